"""Makes a mixture's experts compute in autocast's precision, which their grouped matrix product ignores."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call


def autocast_experts(model: nn.Module) -> None:
    for module in model.modules():
        experts = getattr(module, "experts", None)
        if isinstance(experts, nn.Module) and list(experts.parameters(recurse=False)):
            experts.forward = partial(_forward, experts, experts.forward)


def _forward(
    experts: nn.Module, forward: Callable[..., Any], hidden: Tensor, *arguments: Any, **keywords: Any
) -> Any:
    weights = dict(experts.named_parameters(recurse=False))
    dtype = torch.get_autocast_dtype(hidden.device.type)
    is_cast = all(weight.dtype == dtype for weight in weights.values())
    if is_cast or not torch.is_autocast_enabled(hidden.device.type):
        return forward(hidden, *arguments, **keywords)
    cast_weights = {name: weight.to(dtype) for name, weight in weights.items()}
    return functional_call(experts, cast_weights, (hidden, *arguments), keywords)
