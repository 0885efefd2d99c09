"""The function that transformers' attention layers call. It hands their tensors to the caller's `attend`.

Tensor names end in their shape: T packed tokens, H heads, D head size.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor
from transformers import AttentionInterface

from freewheel.model.attention.options import AttentionOptions
from freewheel.model.attention.tree import Window

IMPLEMENTATION = "freewheel"

Attention: TypeAlias = Callable[[Tensor, Tensor, Tensor, AttentionOptions], Tensor]
"""From queries, and the tables of keys and values that paths point into, to the output."""

Attend: TypeAlias = Callable[[int, Tensor, Tensor, Tensor, AttentionOptions], Tensor]
"""From a layer's index, and its new queries, keys and values as [tokens, heads, size], to its output."""


def attention_dtype(device: torch.device, model_dtype: torch.dtype) -> torch.dtype:
    """That of keys and values too. On a CPU, torch's attention is up to three times slower in bf16."""
    return torch.float32 if device.type == "cpu" else model_dtype


def _attention(
    module: Any,
    query_1HTD: Tensor,
    key_1HTD: Tensor,
    value_1HTD: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend,
    windows: Mapping[int, Window | None],
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    # Under autocast, rotary embeddings leave queries and keys in fp32 while values are in bf16.
    dtype = value_1HTD.dtype
    if torch.is_autocast_enabled(value_1HTD.device.type):
        dtype = torch.get_autocast_dtype(value_1HTD.device.type)
    inner_dtype = attention_dtype(value_1HTD.device, dtype)
    query = _tokens_first(query_1HTD).to(inner_dtype)
    key = _tokens_first(key_1HTD).to(inner_dtype)
    value = _tokens_first(value_1HTD).to(inner_dtype)
    options = AttentionOptions(scaling or query.shape[2] ** -0.5, windows[module.layer_idx], softcap, s_aux)
    if inner_dtype == dtype:
        return attend(module.layer_idx, query, key, value, options)[None], None
    with torch.autocast("cpu", enabled=False):
        output_THD = attend(module.layer_idx, query, key, value, options)
    return output_THD[None].to(dtype), None


def _tokens_first(tensor_1HTD: Tensor) -> Tensor:
    # Unlike indexing, squeezing has a backward pass that copies nothing.
    return tensor_1HTD.squeeze(0).transpose(0, 1)


# Compiled code stops here, so one compiled layer serves every layer index and every tree.
AttentionInterface.register(IMPLEMENTATION, torch.compiler.disable(_attention))
