"""Takes over the two steps of a layer that read earlier tokens: its convolution and its scan.

transformers has no registry for these, as it has for attention. So the functions that a layer calls are
wrapped in its module, and a call without our `recurrence` keyword goes through unchanged.
Tensor names end in their shape: T packed tokens, C channels, H heads, K key size, V value size.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from transformers.activations import ACT2FN


@dataclass(frozen=True)
class ScanInputs:
    """A head's state is [K, V]. Each token decays it, adds key times value, and reads it by query."""

    query_THK: Tensor
    key_THK: Tensor
    value_THV: Tensor
    log_decay_TH: Tensor
    beta_TH: Tensor | None = None
    """For the delta rule, which adds only this share of the value's difference from what the key reads."""


class Recurrence(Protocol):
    """Knows which token comes before each token of a pass, and holds the states that the pass starts from."""

    def convolve(self, layer: int, input_TC: Tensor, weight_CW: Tensor) -> Tensor: ...

    def scan(self, layer: int, inputs: ScanInputs) -> Tensor: ...


def patch_mixers(model: nn.Module) -> list[Any]:
    """Make the modules that have a state (transformers calls them mixers) call us, and return them."""
    mixers = find_mixers(model)
    for mixer in mixers:
        _wrap_functions(type(mixer).__module__)
        # The layer's index would make torch.compile compile each layer apart.
        mixer.forward = torch.compiler.disable(partial(mixer.forward, mixer=mixer))
    return mixers


def unpatch_mixers(model: nn.Module) -> None:
    for mixer in find_mixers(model):
        vars(mixer).pop("forward", None)


def find_mixers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if _is_mixer(module)]


def _is_mixer(module: nn.Module) -> bool:
    """In transformers, every layer with a state has a convolution."""
    return any(isinstance(child, nn.Conv1d) for child in module.children())


@cache
def _wrap_functions(module_name: str) -> None:
    module = sys.modules[module_name]
    replacements: dict[str, Callable[..., Any]] = {
        "causal_conv1d_forward": _convolve,
        "torch_chunk_gated_delta_rule": _delta_rule,
        "mamba2_scan_forward": _mamba2,
    }
    for name, function in replacements.items():
        if hasattr(module, name):
            setattr(module, name, partial(_dispatch, function, getattr(module, name)))


def _dispatch(
    replacement: Callable[..., Any],
    original: Callable[..., Any],
    *arguments: Any,
    recurrence: Recurrence | None = None,
    mixer: Any = None,
    **keywords: Any,
) -> Any:
    if recurrence is None:
        return original(*arguments, **keywords)
    return replacement(recurrence, mixer.layer_idx, *arguments, **keywords)


def _convolve(
    recurrence: Recurrence,
    layer: int,
    convolution: nn.Conv1d,
    input_1CT: Tensor,
    *unused: Any,
    activation: str | None = None,
    **other: Any,
) -> Tensor:
    output_TC = recurrence.convolve(layer, input_1CT.squeeze(0).T, convolution.weight.squeeze(1))
    if convolution.bias is not None:
        output_TC = output_TC + convolution.bias
    if activation:
        output_TC = ACT2FN[activation](output_TC)
    return output_TC.to(input_1CT.dtype).T[None]


def _delta_rule(
    recurrence: Recurrence,
    layer: int,
    query_1THK: Tensor,
    key_1THK: Tensor,
    value_1THV: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    **unused: Any,
) -> tuple[Tensor, None]:
    value_THV = value_1THV.squeeze(0)
    heads = value_THV.shape[1]
    query_THK = _repeat_groups(_l2_normalise(query_1THK.squeeze(0)), heads) * key_1THK.shape[3] ** -0.5
    key_THK = _repeat_groups(_l2_normalise(key_1THK.squeeze(0)), heads)
    inputs = ScanInputs(query_THK, key_THK, value_THV, g.squeeze(0), beta.squeeze(0))
    return recurrence.scan(layer, inputs).to(value_THV.dtype)[None], None


def _mamba2(
    recurrence: Recurrence,
    layer: int,
    mixer: Any,
    input_1TC: Tensor,
    keys_1TC: Tensor,
    queries_1TC: Tensor,
    step_1TH: Tensor,
    *unused: Any,
    **other: Any,
) -> Tensor:
    """Mamba2's B is the key, its C the query, and its input times the time step the value."""
    input_THV = input_1TC.squeeze(0).unflatten(1, (mixer.num_heads, -1))
    step_TH = softplus(step_1TH.squeeze(0).float() + mixer.dt_bias).clamp(*mixer.time_step_limit)
    query_THK = _repeat_groups(queries_1TC.squeeze(0).unflatten(1, (mixer.n_groups, -1)), mixer.num_heads)
    key_THK = _repeat_groups(keys_1TC.squeeze(0).unflatten(1, (mixer.n_groups, -1)), mixer.num_heads)
    value_THV = (input_THV * step_TH[..., None]).to(input_THV.dtype)
    inputs = ScanInputs(query_THK, key_THK, value_THV, -mixer.A_log.float().exp() * step_TH)
    output_THV: Tensor = recurrence.scan(layer, inputs) + mixer.D[:, None] * input_THV
    return output_THV.flatten(1)[None]


def _l2_normalise(vectors: Tensor) -> Tensor:
    vectors = vectors.float()
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _repeat_groups(grouped_TGK: Tensor, heads: int) -> Tensor:
    count, groups, size = grouped_TGK.shape
    return grouped_TGK[:, :, None].expand(count, groups, heads // groups, size).flatten(1, 2)
