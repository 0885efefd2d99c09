"""Which keys each query of a forward pass sees. A key that several sequences share is listed once.

Array names end in their shape: Q queries, K keys.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from freewheel.image import ImageSpan


@dataclass(frozen=True)
class Window:
    """A query sees the last `size` positions, or if `is_chunked` only those in its own chunk of that size."""

    size: int
    is_chunked: bool = False

    def first_visible(self, positions: NDArray[Any]) -> NDArray[Any]:
        behind = positions % self.size if self.is_chunked else np.minimum(positions, self.size - 1)
        first: NDArray[Any] = positions - behind
        return first


@dataclass(frozen=True)
class Segment:
    """Consecutive rows of a forward pass that are the last `queries` tokens of one sequence."""

    queries: int
    path: NDArray[np.integer[Any]]
    """For each token of that sequence, its index among the pass's keys, of which cached ones come first."""
    images: Sequence[ImageSpan] = ()
    """That sequence's images. A segment may begin inside one, but never ends among its pixels."""


class Tree:
    """Query q sees key k if `first_K[k] <= q < end_K[k]` and k's position is in q's window, up to
    `last_visible_Q[q]`. That is q's own position, unless the tree is `seeing_whole_images`.

    Keys are shared between neighbouring segments, so segments should come sorted by their paths.
    """

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.shared = [0]
        """For each segment, how many keys it shares with the one before."""
        for previous, segment in pairwise(segments):
            self.shared.append(common_length(previous.path, segment.path))
        added = [segment.path[shared:] for segment, shared in zip(segments, self.shared, strict=True)]
        self.table_rows_K = np.concatenate(added).astype(np.int64)
        self.first_K = np.empty(len(self.table_rows_K), dtype=np.int32)
        self.end_K = np.empty_like(self.first_K)
        self.positions_K = np.empty_like(self.first_K)
        query_positions = []
        keys = np.empty(0, dtype=np.int64)
        key_count = query_count = 0
        for segment, shared in zip(segments, self.shared, strict=True):
            length = len(segment.path)
            new_keys = np.arange(key_count, key_count + length - shared)
            keys = np.concatenate([keys[:shared], new_keys])
            self.first_K[new_keys] = query_count
            self.positions_K[new_keys] = np.arange(shared, length)
            query_positions.append(np.arange(length - segment.queries, length, dtype=np.int32))
            key_count += len(new_keys)
            query_count += segment.queries
            self.end_K[keys] = query_count
        self.positions_Q = np.concatenate(query_positions)
        self.last_visible_Q = self.positions_Q

    def seeing_whole_images(self) -> "Tree":
        """A copy in which the tokens between an image's two markers all see each other."""
        tree = copy.copy(self)
        tree.last_visible_Q = self.positions_Q.copy()
        row_ends = np.cumsum([segment.queries for segment in self.segments])
        for segment, rows in zip(self.segments, np.split(tree.last_visible_Q, row_ends[:-1]), strict=True):
            for _, start, end in segment.images:
                rows[(start < rows) & (rows < end - 1)] = end - 2
        return tree

    def first_visible_Q(self, window: Window | None) -> NDArray[np.int32]:
        return window.first_visible(self.positions_Q) if window else np.zeros_like(self.positions_Q)


def common_length(first: NDArray[Any], second: NDArray[Any]) -> int:
    overlap = min(len(first), len(second))
    differences = np.flatnonzero(first[:overlap] != second[:overlap])
    return int(differences[0]) if len(differences) else overlap
