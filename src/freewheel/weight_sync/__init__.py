"""Moves weights from the trainer to engines: through shared memory, through disk, or by broadcast.

Start with `publisher.py`, which the train loop calls after each step. It, `broadcaster.py` and
`snapshot_pool.py` run in the controller. `flat_file.py`, `broadcast.py` and `inference_copy.py` copy the
tensors, and run in workers.
"""
