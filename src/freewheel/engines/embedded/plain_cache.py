"""Fills the cache's slots by the plain path, with transformers' own cache in place of our keys and values."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from freewheel.engines.embedded.kv_cache import KVCache, Work
from freewheel.model.plain import PlainPath
from freewheel.model.policy import Policy


@dataclass(eq=False)
class _Batch:
    """Sequences of one length, which so need no padding. Not every model honours an attention mask."""

    cache: Cache


class PlainCache(KVCache):
    """A slot holds only its token and last hidden state.

    transformers' caches last from one step to the next. A sequence that has none, such as at the start of a
    later turn, is computed from its first token.
    """

    def __init__(self, policy: Policy, plain: PlainPath, capacity: int, dtype: torch.dtype) -> None:
        super().__init__(policy, capacity, dtype, graphs=False)
        self._plain = plain
        self._tokens = np.empty(capacity, dtype=np.int64)
        self._rows: dict[int, tuple[_Batch, int]] = {}
        """For the last slot of each sequence of the last step, its batch and its row there."""

    def compute(self, work: Sequence[Work], branch_points: Collection[int] = ()) -> None:
        earlier_rows = self._rows
        self._rows = {}
        for tokens, segment in work:
            slots = segment.path[-segment.queries :]
            self._tokens[slots] = tokens
            for slot in slots.tolist():
                earlier_rows.pop(slot, None)  # the slot has been given to another token
        continued: dict[_Batch, list[np.ndarray]] = defaultdict(list)
        started: dict[tuple[int, int], list[np.ndarray]] = defaultdict(list)
        for _, segment in work:
            path = segment.path
            if segment.queries == 1 and len(path) > 1 and path[-2] in earlier_rows:
                batch, _ = earlier_rows[path[-2]]
                continued[batch].append(path)
            else:
                started[len(path), segment.queries].append(path)
        for batch, paths in continued.items():
            self._continue(batch, [earlier_rows[path[-2]][1] for path in paths], np.stack(paths))
        for (_, new_tokens), paths in started.items():
            self._start(np.stack(paths), new_tokens)

    def _start(self, paths_NT: np.ndarray, new_tokens: int) -> None:
        hidden_NTW, cache = self._plain.prefill(self._tokens_at(paths_NT))
        self._store(paths_NT[:, -new_tokens:], hidden_NTW, _Batch(cache) if cache is not None else None)

    def _continue(self, batch: _Batch, rows: list[int], paths_NT: np.ndarray) -> None:
        tokens_N = self._tokens_at(paths_NT[:, -1])
        hidden_N1W = self._plain.decode(batch.cache, rows, tokens_N, position=paths_NT.shape[1] - 1)
        self._store(paths_NT[:, -1:], hidden_N1W, batch)

    def _tokens_at(self, slots: np.ndarray) -> Tensor:
        if self._routing:
            self._routing.replay(None)  # a colocated trainer may have left some
        return torch.from_numpy(self._tokens[slots]).to(self._policy.device)

    def _store(self, slots_NQ: np.ndarray, hidden_NTW: Tensor, batch: _Batch | None) -> None:
        """The slots are those of the pass's last Q positions."""
        count, new_tokens = slots_NQ.shape
        slots = torch.from_numpy(slots_NQ.astype(np.int64))
        self._hidden[slots] = hidden_NTW[:, -new_tokens:].to(self._hidden.dtype)
        if self._routing:
            routes_NTB = self._routing.last_routes().unflatten(0, (count, -1))
            self._host_routes[slots] = routes_NTB[:, -new_tokens:].cpu()
        if batch:
            for row, slot in enumerate(slots_NQ[:, -1].tolist()):
                self._rows[slot] = (batch, row)
