"""Copies a run's metrics and events to TensorBoard and to Weights & Biases.

Each tracker runs in a process of its own and reads the run's logs, so it can't slow or stop the run.
Start at `relays.py`, which keeps those processes running. `copier.py` is what each of them does.
"""
