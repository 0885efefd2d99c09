"""Turns recorded episodes into new weights.

Start at `trainer.py`. `Trainer.step` packs micro-batches (`packing.py`), runs the model over them
(`passes.py`), takes the loss (`advantages.py`, `losses.py`) and updates the weights (`optimizer.py`).
The controller uses `plan.py` and `algorithm_inputs.py`, so those import no torch.
"""
