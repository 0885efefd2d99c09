"""A faster linear layer for the few rows of a decoding step on an x86 CPU.

MKL, torch's default, copies the weights on every product and runs so thin a one on a single thread.
oneDNN, given the weights as its large operand, streams them as they lie and uses every thread.
"""

from functools import partial

import torch
from torch import Tensor, nn

MAX_ROWS = 64
# Smaller matrices stay in the processor's cache, where the extra call costs more than it saves.
MIN_WEIGHTS = 100_000


def speed_up_decoding(model: nn.Module) -> None:
    if torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available():
        for layer in model.modules():
            if type(layer) is nn.Linear and layer.weight.numel() >= MIN_WEIGHTS:
                layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    decoding = torch.is_inference_mode_enabled() and inputs.numel() <= MAX_ROWS * layer.in_features
    if not decoding or torch.is_autocast_enabled("cpu"):
        return nn.Linear.forward(layer, inputs)
    rows = inputs.reshape(-1, layer.in_features)
    transposed: Tensor = torch.ops.mkldnn._linear_pointwise(layer.weight, rows, None, "none", [], "")
    outputs = transposed.T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs.add_(layer.bias)
