"""`freewheel play` and `fw.play`: one episode, with its environment in this process, shown as it happens.

Start at `run.py`.
"""
