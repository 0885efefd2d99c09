"""A recipe's typed settings, and how they are read from TOML.

Start at `recipe.py` for the whole recipe and `sections/` for its keys. `loading.py` goes from a file and
overrides to a `Recipe`. `stored.py` and `resuming.py` handle a run's own copy, and `sharing.py` decides
which settings may be shown outside the run folder.
"""
