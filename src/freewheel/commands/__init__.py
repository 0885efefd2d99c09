"""What each command does. `cli` parses the flags and prints the results."""
