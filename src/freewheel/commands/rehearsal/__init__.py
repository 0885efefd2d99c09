"""`freewheel check --cluster`: starts a recipe's real workers, and tries every link between them.

Start at `run.py`, which has the order of the links. `links.py` gives each its deadline and records how it
ended. The links themselves are in `nodes.py`, `engines.py` and `training.py`.
"""
