"""Attention for a batch of sequences that have one query each, with no loop over the sequences.

Tensor names end in their shape: S sequences, L their padded length, K keys, H heads, D head size.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag, scaled_dot_product_attention

from freewheel.model.attention.options import AttentionOptions
from freewheel.model.attention.tiled import attend_explicitly
from freewheel.model.attention.tree import Window

GATHERED_KEYS = 2**17

warnings.filterwarnings(
    "ignore", message="Sparse (CSR tensor support is in beta|invariant checks are implicitly)"
)


class DecodeAttention:
    """The attention of one decoding step, for all layers."""

    def __init__(self, paths: Sequence[NDArray[Any]]) -> None:
        self._paths = paths
        self._by_window: dict[Window | None, _PaddedBatch] = {}

    def __call__(
        self, query_SHD: Tensor, key_KHD: Tensor, value_KHD: Tensor, options: AttentionOptions
    ) -> Tensor:
        window = options.window
        if window not in self._by_window:
            paths = self._paths
            if window:
                starts = window.first_visible(np.array([len(path) - 1 for path in paths]))
                paths = [path[start:] for path, start in zip(paths, starts, strict=True)]
            self._by_window[window] = _PaddedBatch(paths, query_SHD.device)
        return self._by_window[window].attend(query_SHD, key_KHD, value_KHD, options)


class _PaddedBatch:
    """The paths, padded to one length. Layers with the same window share it, so it is built once a step."""

    def __init__(self, paths: Sequence[NDArray[Any]], device: torch.device) -> None:
        lengths_S = np.array([len(path) for path in paths])
        real_SL = np.arange(lengths_S.max()) < lengths_S[:, None]
        # Padding points at a real key: an unwritten one could hold a NaN, which no mask removes.
        paths_SL = np.full(real_SL.shape, paths[0][0], dtype=np.int64)
        paths_SL[real_SL] = np.concatenate(paths)
        padding_SL = np.where(real_SL, np.float32(0), np.float32(-np.inf))
        self._paths_SL = torch.from_numpy(paths_SL).to(device)
        self._padding_S1L = torch.from_numpy(padding_SL[:, None]).to(device)
        self._patterns: dict[tuple[int, ...], Tensor] = {}

    def attend(
        self, query_SHD: Tensor, key_KHD: Tensor, value_KHD: Tensor, options: AttentionOptions
    ) -> Tensor:
        if query_SHD.is_cpu and query_SHD.dtype == torch.float32 and not torch.is_grad_enabled():
            return self._attend_in_place(query_SHD, key_KHD, value_KHD, options)
        rows = max(1, GATHERED_KEYS // self._paths_SL.shape[1])
        chunks = zip(
            query_SHD.split(rows), self._paths_SL.split(rows), self._padding_S1L.split(rows), strict=True
        )
        return torch.cat([_attend_gathered(*chunk, key_KHD, value_KHD, options) for chunk in chunks])

    def _attend_in_place(
        self, query_SHD: Tensor, key_KHD: Tensor, value_KHD: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Reads keys and values where they lie. On a CPU, gathering them costs several times the maths."""
        count, heads, _ = query_SHD.shape
        pattern = self._pattern(heads, *key_KHD.shape[:2])
        keys = key_KHD.flatten(0, 1)
        values = value_KHD.flatten(0, 1)
        scores = torch.sparse.sampled_addmm(
            pattern, query_SHD.flatten(0, 1), keys.T, alpha=options.scale
        ).values()
        weights_SH1L = options.weights(scores.view(count, heads, 1, -1), self._padding_S1L[:, None])
        output = embedding_bag(
            pattern.col_indices(),
            values,
            pattern.crow_indices(),
            mode="sum",
            per_sample_weights=weights_SH1L.flatten(),
            include_last_offset=True,
        )
        return output.view(count, heads, -1)

    def _pattern(self, heads: int, keys: int, key_heads: int) -> Tensor:
        """A sparse matrix with a row for each query head, and an entry for each key that it reads."""
        if (heads, keys, key_heads) not in self._patterns:
            count, length = self._paths_SL.shape
            key_head_H1 = torch.arange(heads)[:, None] // (heads // key_heads)
            columns = (self._paths_SL[:, None] * key_heads + key_head_H1).flatten()
            # Columns are unsorted and padding repeats them, which the two kernels above don't mind.
            self._patterns[heads, keys, key_heads] = torch.sparse_csr_tensor(
                torch.arange(count * heads + 1) * length,
                columns,
                torch.zeros(len(columns)),
                size=(count * heads, keys * key_heads),
                check_invariants=False,
            )
        return self._patterns[heads, keys, key_heads]


def _attend_gathered(
    query_SHD: Tensor,
    paths_SL: Tensor,
    padding_S1L: Tensor,
    key_KHD: Tensor,
    value_KHD: Tensor,
    options: AttentionOptions,
) -> Tensor:
    count, heads, size = query_SHD.shape
    slots = paths_SL.flatten()
    key_SHLD = key_KHD.index_select(0, slots).unflatten(0, (count, -1)).transpose(1, 2)
    value_SHLD = value_KHD.index_select(0, slots).unflatten(0, (count, -1)).transpose(1, 2)
    if not options.has_plain_softmax:
        mask_S11L = padding_S1L[:, None]
        return attend_explicitly(query_SHD[:, :, None], key_SHLD, value_SHLD, mask_S11L, options)[:, :, 0]
    # The heads that share a key head are passed as its queries, so that keys are read once.
    output = scaled_dot_product_attention(
        query_SHD.reshape(count, key_KHD.shape[1], -1, size),
        key_SHLD,
        value_SHLD,
        attn_mask=padding_S1L[:, None].to(query_SHD.dtype),
        scale=options.scale,
    )
    return output.reshape(count, heads, -1)
