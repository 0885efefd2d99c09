"""Faster linear layers for generation on an x86 CPU, where a decoding step's cost is reading the weights.

MKL, torch's default, copies the weights on every product and runs so thin a one on a single thread.
oneDNN, given the weights as its large operand, streams them in place and uses every thread.
FBGEMM computes in fp32 from a copy in 16 bits, so it reads half as much. Making that copy takes seconds,
so it is used only for frozen weights.
"""

from functools import cached_property

import torch
from torch import Tensor, nn

MAX_ROWS = 64
# Smaller matrices stay in the processor's cache, where the extra call costs more than it saves.
MIN_WEIGHTS = 100_000
# fp16 holds any weight that was published in bf16, but for the last bits of those next to zero.
MAX_ROUNDING = 2**-25
# Workers keep the memory that they free, so comparing a whole output head at once would cost them a gigabyte.
COMPARED_ROWS = 1024


def speed_up_decoding(model: nn.Module) -> None:
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.numel() >= MIN_WEIGHTS:
            layer.forward = _FastLinear(layer).forward  # type: ignore[method-assign]


class _FastLinear:
    """Replaces a layer's `forward` and not the layer, so that its parameters keep their names."""

    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer

    def forward(self, input: Tensor) -> Tensor:
        layer = self._layer
        if not torch.is_inference_mode_enabled() or torch.is_autocast_enabled("cpu"):
            return nn.Linear.forward(layer, input)
        if self._half_weights is not None:
            outputs: Tensor = torch.ops.quantized.linear_dynamic_fp16(input, self._half_weights)
            return outputs
        if input.numel() > MAX_ROWS * layer.in_features:
            return nn.Linear.forward(layer, input)
        rows = input.reshape(-1, layer.in_features)
        transposed: Tensor = torch.ops.mkldnn._linear_pointwise(layer.weight, rows, None, "none", [], "")
        outputs = transposed.T.contiguous().view(*input.shape[:-1], -1)
        return outputs if layer.bias is None else outputs.add_(layer.bias)

    @cached_property
    def _half_weights(self) -> object | None:
        """Made at first use, since a process that only trains has no need of them."""
        weight = self._layer.weight
        if weight.requires_grad or "fbgemm" not in torch.backends.quantized.supported_engines:
            return None
        if not all(_fits_fp16(rows) for rows in weight.split(COMPARED_ROWS)):
            return None
        packed: object = torch.ops.quantized.linear_prepack_fp16(weight, self._layer.bias)
        return packed


def _fits_fp16(weights: Tensor) -> bool:
    rounding = weights.half() - weights
    return bool(rounding.abs().max() <= MAX_ROUNDING)
