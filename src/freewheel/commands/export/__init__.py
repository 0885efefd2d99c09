"""`freewheel export` and `freewheel trace`: a run's weights and timeline, for other programs to read.

Start at `run.py`. `served_model.py` makes a server behave as training did, and `model_card.py` writes the
README.
"""
