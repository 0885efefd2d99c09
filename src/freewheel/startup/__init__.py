"""What is settled before step 0."""
