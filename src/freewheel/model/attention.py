"""Attention over packed tokens, where each run of queries reads keys gathered along its own path.

The trainer gathers keys from the pack itself and the engine from its cache; the rest is shared.
Tensor names end in their shape: Q queries, K keys, H heads, D head size.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from freewheel.model.decode_attention import DecodeBatch

IMPLEMENTATION = "freewheel"

Attention: TypeAlias = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""From queries, the tables of keys and values that paths point into, and a scale, to the output."""

Attend: TypeAlias = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
"""From a layer's index, its queries, keys and values as [tokens, heads, size] and a scale, to its output."""


@dataclass(frozen=True)
class Segment:
    """Consecutive rows of a pack that are the last `queries` tokens of one sequence."""

    queries: int
    path: NDArray[np.integer[Any]]
    """Where the key of every token of that sequence is, in order."""


class Layout:
    """The index tensors and masks of one forward pass, built once and used by every layer.

    Leading segments of one query are an engine's decoding sequences. They are batched together, by
    `decode` if that is given.
    """

    def __init__(
        self, segments: Sequence[Segment], device: torch.device, decode: Attention | None = None
    ) -> None:
        self._singles = next((i for i, each in enumerate(segments) if each.queries > 1), len(segments))
        singles, self._runs, self._device = segments[: self._singles], segments[self._singles :], device
        self._decode = decode or (
            DecodeBatch([each.path for each in singles], device).attend if singles else None
        )
        self._query_counts = [segment.queries for segment in self._runs]
        self._key_counts = [len(segment.path) for segment in self._runs]
        self._masks: dict[int, Tensor] = {}

    def attend(self, query_QHD: Tensor, key_KHD: Tensor, value_KHD: Tensor, scale: float) -> Tensor:
        """Causal attention aligned bottom-right: a segment's last query sees its whole path."""
        outputs = []
        if self._decode:
            outputs.append(self._decode(query_QHD[: self._singles], key_KHD, value_KHD, scale))
            query_QHD = query_QHD[self._singles :]
        if self._runs:
            # One gather for all, so that the backward pass scatters once and not once a segment.
            keys, values = key_KHD.index_select(0, self._paths), value_KHD.index_select(0, self._paths)
            method = self._attend_varlen if _flash_can_run(query_QHD, values) else self._attend_each
            outputs += method(query_QHD, keys, values, scale)
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _attend_varlen(
        self, query_QHD: Tensor, key_KHD: Tensor, value_KHD: Tensor, scale: float
    ) -> list[Tensor]:
        from torch.nn.attention.varlen import varlen_attn

        # torch 2.11 takes grouped heads as they come; later versions want to be told.
        grouped = {"enable_gqa": True} if "enable_gqa" in (varlen_attn.__kwdefaults__ or {}) else {}
        output = varlen_attn(
            query_QHD.contiguous(),
            key_KHD,
            value_KHD,
            *self._starts,
            max(self._query_counts),
            max(self._key_counts),
            scale=scale,
            window_size=(-1, 0),
            **grouped,  # type: ignore[arg-type]
        )
        assert isinstance(output, Tensor)
        return [output]

    def _attend_each(
        self, query_QHD: Tensor, key_KHD: Tensor, value_KHD: Tensor, scale: float
    ) -> list[Tensor]:
        queries = query_QHD.split(self._query_counts)
        keys, values = key_KHD.split(self._key_counts), value_KHD.split(self._key_counts)
        outputs = []
        for index, parts in enumerate(zip(queries, keys, values, strict=True)):
            query, key, value = (part.transpose(0, 1)[None] for part in parts)
            mask = self._causal_mask(index, query, key.shape[2])
            output = scaled_dot_product_attention(
                query, key, value, attn_mask=mask, is_causal=mask is None, scale=scale, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1))
        return outputs

    def _causal_mask(self, index: int, query_1HQD: Tensor, keys: int) -> Tensor | None:
        queries = query_1HQD.shape[2]
        if queries == keys:
            return None
        if index not in self._masks:
            self._masks[index] = query_1HQD.new_full((queries, keys), -torch.inf).triu_(keys - queries + 1)
        return self._masks[index]

    @cached_property
    def _paths(self) -> Tensor:
        return torch.from_numpy(np.concatenate([segment.path for segment in self._runs])).to(self._device)

    @cached_property
    def _starts(self) -> tuple[Tensor, Tensor]:
        queries, keys = (
            torch.from_numpy(np.cumsum([0, *counts], dtype=np.int32)).to(self._device)
            for counts in (self._query_counts, self._key_counts)
        )
        return queries, keys


def _flash_can_run(query_QHD: Tensor, value_KHD: Tensor) -> bool:
    size = query_QHD.shape[2]
    fits = query_QHD.dtype != torch.float32 and size == value_KHD.shape[2] and size % 8 == 0 and size <= 256
    return query_QHD.is_cuda and fits and torch.cuda.get_device_capability(query_QHD.device)[0] >= 8


def _attention(
    module: Any,
    query_1HQD: Tensor,
    key_1HQD: Tensor,
    value_1HQD: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for option, feature in (("softcap", "soft-capped attention"), ("s_aux", "attention sinks")):
        if options.get(option) is not None:
            raise NotImplementedError(f"it has {feature}")
    # Under autocast, rotary embeddings leave queries and keys in fp32 while values are in bf16.
    query, key, value = (
        part[0].transpose(0, 1).to(value_1HQD.dtype) for part in (query_1HQD, key_1HQD, value_1HQD)
    )
    return attend(module.layer_idx, query, key, value, scaling or query.shape[2] ** -0.5)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
