"""Places, starts and supervises workers."""
