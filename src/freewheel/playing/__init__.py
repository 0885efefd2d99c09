"""Rollout workers: processes that play training episodes, so that the controller handles only ids and sizes.

Start at `api.py`, which has all that passes between the two. `pool.py` is the controller's end, and
`worker/service.py` a worker's. `turn_logs.py` serves whichever process plays.
"""
