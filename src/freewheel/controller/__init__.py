"""The three loops of a training run, and their wiring.

Start with `train_loop.py`, which is one step from batch to weight sync. `rollout_loop.py` plays the episodes,
and `eval_loop.py` scores snapshots. `wiring.py` connects them, and `attempt.py` starts and stops them.

`schedule/scheduler.py` enforces the staleness bound. `weight_sync/publisher.py` gets weights to the engines.
"""
