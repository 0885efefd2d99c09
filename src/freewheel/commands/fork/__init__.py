"""`freewheel fork`: writes a new run folder as if the parent had stopped at a checkpoint, and resumes it.

Start at `run.py`. `models.py` copies the weights, and `history.py` the metrics and the place in the tasks.
"""
