"""Images on their way to a model, with no torch: reading them, and how each family of models takes them.

Start at `intake.py`, which checks the images that come from environments and agents. `processor.py` says how
many tokens an image takes. The vision tower itself runs in `model/vision/`.
"""
