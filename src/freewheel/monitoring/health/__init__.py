"""Judges a run by its rows of metrics alone, so that a resume can work it all out again.

Start with `monitor.py`. It runs the `detectors` on the recent `history`, and decides whether their alarms
amount to a collapse. `audit.py` looks for reward hacking, and `retention.py` says which checkpoints to keep.
"""
