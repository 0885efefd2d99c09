"""The engine that runs a transformers model in a worker process, on a CPU or a GPU."""
