"""Start a worker process, call it, and see it die."""
