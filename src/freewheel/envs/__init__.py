"""Environments: the class that users write, and all that loads and calls it.

Start with `env.py`, which is the whole API for an author. `tools.py` derives tools' schemas, and `loading.py`
finds the class that a recipe names. `builtin/` and `adapters/` hold ready-made environments. `runtime/` calls
them: a tool's time-out, its retries and its limits are in `runtime/session.py`.
"""
