"""The states of a model's recurrent layers, after some of the cached tokens.

A state is far larger than a token's keys, so few are kept: at the ends of prompts and turns, and at branch
points. A sequence that finds none at its last cached token computes on from the nearest one before it.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from freewheel.model.policy import Policy
from freewheel.model.recurrent.layout import StateName, TreeRecurrence
from freewheel.model.recurrent.runs import NO_TOKEN, Runs

ZERO_ROW = 0
"""The state before any token."""
SPARE_ROW = 1
"""Takes the states that are not kept. Nothing reads it."""
RESERVED_ROWS = (ZERO_ROW, SPARE_ROW)
MIN_STATES = 8
MAX_STATES = 4096
STATES_PER_SEQUENCE = 3
"""A running sequence reads one and writes one. The third leaves room for those of prompts and turns."""


def bytes_per_state(policy: Policy) -> int:
    return sum(4 * shape.numel() for shape in policy.state_shapes.values())


class StateCache:
    """Lets a model with recurrent layers go on from a cached prefix, for which keys alone are not enough."""

    def __init__(self, policy: Policy, memory_bytes: int) -> None:
        self.capacity = min(MAX_STATES, max(MIN_STATES, memory_bytes // bytes_per_state(policy)))
        self._device = policy.device
        self.tables: dict[StateName, Tensor] = {}
        for name, shape in policy.state_shapes.items():
            self.tables[name] = torch.empty(len(RESERVED_ROWS) + self.capacity, *shape, device=policy.device)
            self.tables[name][: len(RESERVED_ROWS)] = 0
        self.clear()

    def clear(self) -> None:
        self._rows: OrderedDict[int, int] = OrderedDict()
        """By cache slot, the least recently used first."""
        first_row = len(RESERVED_ROWS)
        self._free = list(reversed(range(first_row, first_row + self.capacity)))
        self._in_mid_turn: set[int] = set()

    def forget(self, slots: Iterable[int]) -> None:
        for slot in slots:
            if slot in self._rows:
                self._free.append(self._rows.pop(slot))
                self._in_mid_turn.discard(slot)

    def resumable_length(self, path: Sequence[int], scheduled: Collection[int]) -> int:
        """The most tokens of a path after which there is a state, or will be one in the coming pass."""
        for length in range(len(path), 0, -1):
            if path[length - 1] in self._rows or path[length - 1] in scheduled:
                return length
        return 0

    def assign(self, runs: Runs, decoded: Collection[int]) -> tuple[list[int], list[int]]:
        """The row of each source, and that for each run's last state. `decoded` are sampled tokens' slots.

        No row is in both lists, so a pass may write in any order, and may be run twice.
        """
        stored = [slot for slot in runs.sources if slot != NO_TOKEN]
        sources = [ZERO_ROW if slot == NO_TOKEN else self._rows[slot] for slot in runs.sources]
        for slot in stored:
            self._rows.move_to_end(slot)
        ends = [run.last_token for run in runs.runs]
        self.forget(ends)
        # If there isn't room for all, the sequences' own ends come before branch points.
        parents = {run.previous_token for run in runs.runs}
        ends_by_priority = sorted(ends, key=parents.__contains__)
        for slot in ends_by_priority[: self.capacity - len(stored)]:
            if not self._free:
                least_recent = next(iter(self._rows))
                self.forget([least_recent])
            self._rows[slot] = self._free.pop()
            if slot in decoded:
                self._in_mid_turn.add(slot)
        targets = [self._rows.get(slot, SPARE_ROW) for slot in ends]
        # A turn that goes on has no more use for the state of the token before.
        continued = (run.previous_token for run in runs.runs if run.last_token in decoded)
        self.forget([slot for slot in continued if slot in self._in_mid_turn])
        return sources, targets

    def recurrence(self, runs: Runs, sources: list[int], targets: list[int]) -> TreeRecurrence:
        sources_S = torch.tensor(sources).to(self._device, non_blocking=True)
        targets_R = torch.tensor(targets).to(self._device, non_blocking=True)

        def read(name: StateName, shape: tuple[int, ...]) -> Tensor:
            return self.tables[name].index_select(0, sources_S)

        def write(name: StateName, states: Tensor) -> None:
            self.tables[name].index_copy_(0, targets_R, states)

        return TreeRecurrence(runs, read, write)
