"""`freewheel check`: tests environments and rewards, with scripts in place of a model.

Start at `run.py`, which calls each kind of check in turn. Each returns the `Finding`s of `findings.py`.
"""
