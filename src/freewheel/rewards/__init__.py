"""Ways to score an episode that environments share.

Start at `verifiers.py`, which compares an answer with the right one; most other modules read numbers, units,
formulas or words for it. `judge.py` asks a language model, and `solved.py` decides what counts as solved.
"""
