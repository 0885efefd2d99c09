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

Attend: TypeAlias = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
"""From a layer's index, its queries, keys and values as [tokens, heads, size] and a scale, to its output."""


@dataclass(frozen=True)
class Segment:
    """Consecutive rows of a pack that are the last `queries` tokens of one sequence."""

    queries: int
    path: NDArray[np.integer[Any]]
    """Where the key of every token of that sequence is, in order."""


class Layout:
    """The index tensors and masks of one forward pass, built once and used by every layer."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._segments, self._device = segments, device
        self._query_counts = [segment.queries for segment in segments]
        self._key_counts = [len(segment.path) for segment in segments]
        # Leading one-query segments are an engine's decoding sequences, and are batched together.
        self._singles = next((i for i, count in enumerate(self._query_counts) if count > 1), len(segments))
        self._masks: dict[int, Tensor] = {}

    def attend(self, query_QHD: Tensor, key_KHD: Tensor, value_KHD: Tensor, scale: float) -> Tensor:
        """Causal attention aligned bottom-right: a segment's last query sees its whole path."""
        if query_QHD.is_cuda and query_QHD.dtype != torch.float32 and _flash_can_run(query_QHD):
            return self._attend_varlen(query_QHD, key_KHD, value_KHD, scale)
        outputs = []
        if self._singles:
            outputs.append(self._decode_batch.attend(query_QHD[: self._singles], key_KHD, value_KHD, scale))
        if self._singles < len(self._segments):
            outputs += self._attend_runs(query_QHD[self._singles :], key_KHD, value_KHD, scale)
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _attend_varlen(self, query_QHD: Tensor, key_KHD: Tensor, value_KHD: Tensor, scale: float) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        paths_K, query_starts, key_starts = self._varlen_indices
        # torch 2.11 takes grouped heads as they come; later versions want to be told.
        grouped = {"enable_gqa": True} if "enable_gqa" in (varlen_attn.__kwdefaults__ or {}) else {}
        output = varlen_attn(
            query_QHD.contiguous(),
            key_KHD.index_select(0, paths_K),
            value_KHD.index_select(0, paths_K),
            query_starts,
            key_starts,
            max(self._query_counts),
            max(self._key_counts),
            scale=scale,
            window_size=(-1, 0),
            **grouped,  # type: ignore[arg-type]
        )
        assert isinstance(output, Tensor)
        return output

    def _attend_runs(
        self, query_QHD: Tensor, key_KHD: Tensor, value_KHD: Tensor, scale: float
    ) -> list[Tensor]:
        # One gather and one split, so that the backward pass scatters once and not once a segment.
        key_counts = self._key_counts[self._singles :]
        queries = query_QHD.split(self._query_counts[self._singles :])
        keys = key_KHD.index_select(0, self._run_paths).split(key_counts)
        values = value_KHD.index_select(0, self._run_paths).split(key_counts)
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
    def _run_paths(self) -> Tensor:
        return self._tensor(np.concatenate([segment.path for segment in self._segments[self._singles :]]))

    @cached_property
    def _decode_batch(self) -> DecodeBatch:
        return DecodeBatch([segment.path for segment in self._segments[: self._singles]], self._device)

    @cached_property
    def _varlen_indices(self) -> tuple[Tensor, Tensor, Tensor]:
        return (
            self._tensor(np.concatenate([segment.path for segment in self._segments])),
            self._tensor(np.cumsum([0, *self._query_counts], dtype=np.int32)),
            self._tensor(np.cumsum([0, *self._key_counts], dtype=np.int32)),
        )

    def _tensor(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(self._device)


def _flash_can_run(query_QHD: Tensor) -> bool:
    size = query_QHD.shape[2]
    return size % 8 == 0 and size <= 256 and torch.cuda.get_device_capability(query_QHD.device)[0] >= 8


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
