"""Tree attention on any device: each tile of consecutive queries gathers the keys that it may see.

Tensor names end in their shape: Q queries, K keys, H heads, D head size.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from freewheel.model.attention.options import AttentionOptions
from freewheel.model.attention.tree import Tree, Window

TILE_QUERIES = 128
# In pairs of a query and a key: what one more call costs, and what gathering one more key costs.
CALL_COST = 8192
GATHER_COST = 8
KEPT_KEYS_PER_QUERY = 8
"""A gathered key takes about an eighth of a token's activations. Past this, backward gathers them again."""
KEPT_MASK_ENTRIES = 2**24


class TiledAttention:
    """Holds a tree's tiles, for all the layers that have one kind of window."""

    def __init__(self, tree: Tree, window: Window | None, device: torch.device) -> None:
        self._tiles = [_Tile(tree, window, start, end, device) for start, end in _tile_bounds(tree)]
        self._query_counts = [tile.query_count for tile in self._tiles]
        self._key_counts = [len(tile.table_rows_K) for tile in self._tiles]
        self._gathered_rows: Tensor | None = None
        if sum(self._key_counts) <= KEPT_KEYS_PER_QUERY * sum(self._query_counts):
            self._gathered_rows = torch.cat([tile.table_rows_K for tile in self._tiles])
        if np.dot(self._query_counts, self._key_counts) <= KEPT_MASK_ENTRIES:
            for tile in self._tiles:
                tile.keep_mask()

    def __call__(
        self, query_QHD: Tensor, key_KHD: Tensor, value_KHD: Tensor, options: AttentionOptions
    ) -> Tensor:
        queries = query_QHD.split(self._query_counts)
        outputs = []
        if self._gathered_rows is not None and options.has_plain_softmax:
            # One gather for all, so that the backward pass scatters once and not once a tile.
            keys = key_KHD.index_select(0, self._gathered_rows).split(self._key_counts)
            values = value_KHD.index_select(0, self._gathered_rows).split(self._key_counts)
            for tile, query, key, value in zip(self._tiles, queries, keys, values, strict=True):
                outputs.append(tile.attend(query, key, value, options))
            return torch.cat(outputs)
        for tile, query in zip(self._tiles, queries, strict=True):
            arguments = (query, key_KHD, value_KHD, options)
            if torch.is_grad_enabled():
                output = checkpoint(
                    tile.gather_and_attend, *arguments, use_reentrant=False, preserve_rng_state=False
                )
            else:
                output = tile.gather_and_attend(*arguments)
            outputs.append(output)
        return torch.cat(outputs)


class _Tile:
    """Consecutive queries and the keys that any of them sees: one call of dense attention, with a mask."""

    def __init__(self, tree: Tree, window: Window | None, start: int, end: int, device: torch.device) -> None:
        last_visible_Q = tree.last_visible_Q[start:end]
        first_visible_Q = tree.first_visible_Q(window)[start:end]
        is_in_rows_K = (tree.first_K < end) & (tree.end_K > start)
        is_in_window_K = (tree.positions_K >= first_visible_Q.min()) & (
            tree.positions_K <= last_visible_Q.max()
        )
        keys = np.flatnonzero(is_in_rows_K & is_in_window_K)
        queries_3Q = np.stack([np.arange(start, end, dtype=np.int32), first_visible_Q, last_visible_Q])
        keys_3K = np.stack([tree.first_K[keys], tree.end_K[keys], tree.positions_K[keys]])
        self.query_count = end - start
        self.table_rows_K = torch.from_numpy(tree.table_rows_K[keys]).to(device)
        self._queries_3Q1 = torch.from_numpy(queries_3Q[..., None]).to(device)
        self._keys_3K = torch.from_numpy(keys_3K).to(device)
        self._kept_mask_QK: Tensor | None = None

    def keep_mask(self) -> None:
        self._kept_mask_QK = self._mask()

    def gather_and_attend(
        self, query_QHD: Tensor, key_KHD: Tensor, value_KHD: Tensor, options: AttentionOptions
    ) -> Tensor:
        key_KHD = key_KHD.index_select(0, self.table_rows_K)
        value_KHD = value_KHD.index_select(0, self.table_rows_K)
        return self.attend(query_QHD, key_KHD, value_KHD, options)

    def attend(
        self, query_QHD: Tensor, key_KHD: Tensor, value_KHD: Tensor, options: AttentionOptions
    ) -> Tensor:
        query, key, value = (part.transpose(0, 1)[None] for part in (query_QHD, key_KHD, value_KHD))
        mask_QK = self._mask()
        if options.has_plain_softmax:
            output = scaled_dot_product_attention(
                query, key, value, attn_mask=mask_QK.to(query.dtype), scale=options.scale, enable_gqa=True
            )
        else:
            output = attend_explicitly(query, key, value, mask_QK, options)
        return output.squeeze(0).transpose(0, 1)

    def _mask(self) -> Tensor:
        if self._kept_mask_QK is not None:
            return self._kept_mask_QK
        rows_Q1, first_visible_Q1, last_visible_Q1 = self._queries_3Q1
        first_K, end_K, positions_K = self._keys_3K
        is_on_path_QK = (first_K <= rows_Q1) & (rows_Q1 < end_K)
        is_in_window_QK = (first_visible_Q1 <= positions_K) & (positions_K <= last_visible_Q1)
        return torch.where(is_on_path_QK & is_in_window_QK, 0.0, -torch.inf)


def attend_explicitly(
    query_NHQD: Tensor, key_NHKD: Tensor, value_NHKD: Tensor, mask: Tensor, options: AttentionOptions
) -> Tensor:
    """Attention with soft caps and sinks, which torch's fused attention lacks. Heads may be grouped."""
    count, heads, queries, size = query_NHQD.shape
    key_heads = key_NHKD.shape[1]
    scores = query_NHQD.reshape(count, key_heads, -1, size) @ key_NHKD.mT * options.scale
    weights_NHQK = options.weights(scores.view(count, heads, queries, -1), mask)
    output = weights_NHQK.to(value_NHKD.dtype).reshape(scores.shape) @ value_NHKD
    return output.view(count, heads, queries, -1)


def _tile_bounds(tree: Tree) -> Iterator[tuple[int, int]]:
    """Rows for each tile. Segments share one while the pairs that its mask hides cost less than a call."""
    start = end = keys = 0
    for segment, shared in zip(tree.segments, tree.shared, strict=True):
        length = len(segment.path)
        masked_pairs = (end - start) * (length - shared) + segment.queries * (keys - shared)
        fits = end - start + segment.queries <= TILE_QUERIES
        if end > start and not (fits and masked_pairs <= CALL_COST + GATHER_COST * shared):
            yield start, end
            start = end
        keys = keys + length - shared if end > start else length
        end += segment.queries
        while end - start > TILE_QUERIES:
            yield start, start + TILE_QUERIES
            start += TILE_QUERIES
    yield start, end
