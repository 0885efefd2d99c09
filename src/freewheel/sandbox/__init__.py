"""Runs code that a model wrote, away from the user's files and network.

Start with `interpreter.py`. It runs `kernel.py` under the command that `bubblewrap.py` builds.
"""
