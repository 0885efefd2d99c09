"""What each command does, with a module or a package for each. `cli` parses the flags and prints the results.

Start at `train/`. `frozen_model.py` is the setup that `evaluate/` and `curate.py` share.
"""
