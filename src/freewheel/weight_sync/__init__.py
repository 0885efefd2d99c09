"""Moving weights from the trainer to engines: through shared memory, through disk, or by broadcast."""
