"""`freewheel compare`: two evaluations of the same tasks, paired task by task.

Start at `run.py`. `sides.py` reads one evaluation, `paired.py` has the interval, and `prompts.py` checks a
served export's tokens.
"""
