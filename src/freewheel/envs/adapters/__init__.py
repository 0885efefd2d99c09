"""Environments from public collections. Each file wraps one in an `Env`; start with `reasoning_gym.py`."""
