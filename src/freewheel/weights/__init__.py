"""Moving weights from the trainer to engines on the same machine, through shared memory."""
