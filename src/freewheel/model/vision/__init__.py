"""Images inside a forward pass, for the trainer and the embedded engine alike.

`spans.py` finds them among a sequence's tokens, and `tower.py` turns them into the text model's inputs.
"""
