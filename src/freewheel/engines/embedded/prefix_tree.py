"""Which cache slot holds which token: a tree with one node, and one slot, for each distinct prefix."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

Path: TypeAlias = "array[int]"
"""The slots of a sequence's first tokens, in order."""

_UNUSED_SLOT = -1
SHORTEST_CHECKED_PATH = 128
"""Below this, looking up each token costs less than NumPy's calls."""


class PrefixTree:
    """Allocates cache slots, so that sequences with a common prefix share the slots of that prefix.

    An edge is one integer, `(parent slot + 1) << 32 | token`, where the root's slot is -1. The loops spell
    that out, since a function call for every token would slow them down.
    """

    def __init__(self, capacity: int, on_eviction: Callable[[list[int]], None] = lambda slots: None) -> None:
        self._on_eviction = on_eviction
        self.capacity = capacity
        self._edges = np.empty(capacity, dtype=np.int64)
        self._depths = np.empty(capacity, dtype=np.int32)
        self._last_used = np.empty(capacity, dtype=np.int64)
        self.clear()

    def clear(self) -> None:
        self._children: dict[int, int] = {}
        self._freed: list[int] = []
        # Slots are handed out from 0, so a CPU never touches memory that the work doesn't need.
        self._high_water_mark = 0
        self._clock = 0

    @property
    def free(self) -> int:
        return self.capacity - len(self._children)

    def follow(self, path: Path, tokens: Sequence[int]) -> None:
        """Extend `path` over as many of `tokens` as are cached."""
        slot = path[-1] if path else -1
        find_child = self._children.get
        for token in tokens[len(path) :]:
            slot = find_child((slot + 1) << 32 | token, -1)
            if slot < 0:
                return
            path.append(slot)

    def valid_part(self, old_path: Path, tokens: Sequence[int]) -> Path:
        """The beginning of a released path that still holds the first of `tokens`, whatever came since.

        It checks all the edges at once, which for a long path is far faster than `follow`.
        """
        length = min(len(old_path), len(tokens))
        if length < SHORTEST_CHECKED_PATH:
            return array("i")
        slots = np.frombuffer(old_path, dtype=np.int32, count=length).astype(np.int64)
        edges = np.asarray(tokens)[:length].astype(np.int64)
        edges[1:] |= (slots[:-1] + 1) << 32
        is_valid = (self._edges[slots] == edges) & (slots < self._high_water_mark)
        return old_path[: length if is_valid.all() else int(is_valid.argmin())]

    def grow(self, path: Path, tokens: Iterable[int]) -> None:
        """Give new slots to tokens that are not cached. The caller must fill them before they are read."""
        slot = path[-1] if path else -1
        for token in tokens:
            edge = (slot + 1) << 32 | token
            if self._freed:
                slot = self._freed.pop()
            else:
                slot = self._high_water_mark
                self._high_water_mark += 1
            self._children[edge] = slot
            self._edges[slot] = edge
            self._depths[slot] = len(path)
            path.append(slot)

    def release(self, path: Path) -> None:
        """Note that a path is no longer in use. It stays cached until its room is needed."""
        self._clock += 1
        self._last_used[np.array(path)] = self._clock
        del path[:]

    def shorten(self, path: Path, length: int) -> None:
        if len(path) > length:
            self.release(path[:])
            del path[length:]

    def make_room(self, slots: int, in_use: Iterable[Path]) -> bool:
        """Evict the least recently used tokens until `slots` are free, or return False and evict none."""
        if self.free >= slots:
            return True
        evictable = self._edges[: self._high_water_mark] != _UNUSED_SLOT
        evictable[np.frombuffer(b"".join(in_use), dtype=np.int32)] = False
        candidates = np.flatnonzero(evictable)
        if self.free + len(candidates) < slots:
            return False
        # A parent was used at least as recently as its children, so leaves go first.
        order = np.lexsort((-self._depths[candidates], self._last_used[candidates]))
        # Take more than is needed, so that this search is rare.
        count = max(slots - self.free, self.capacity // 16)
        evicted = candidates[order[:count]]
        for edge in self._edges[evicted].tolist():
            del self._children[edge]
        self._edges[evicted] = _UNUSED_SLOT
        self._freed += evicted.tolist()
        self._on_eviction(evicted.tolist())
        return True
