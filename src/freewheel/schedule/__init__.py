"""What is sampled and what is trained on, and when. No torch, no I/O, and the clock is passed in."""
