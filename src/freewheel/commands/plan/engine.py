"""A simulated engine: a batch whose sequences all advance together, ever more slowly as it fills."""

import heapq
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from freewheel.commands.plan.costs import Costs
from freewheel.commands.plan.workload import EpisodeShape, GroupShape
from freewheel.schedule.groups import Slot


class Clock:
    """Virtual time: it jumps from one scheduled event to the next."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._order = itertools.count()

    def at(self, time: float, action: Callable[[Any], None], argument: Any = None) -> None:
        heapq.heappush(self._events, (time, next(self._order), action, argument))

    def tick(self) -> None:
        self.now, _, action, argument = heapq.heappop(self._events)
        action(argument)


@dataclass(eq=False, slots=True)
class SimulatedRollout:
    """The progress of one episode in a simulation."""

    slot: Slot
    group_shape: GroupShape
    episode: EpisodeShape
    turns: int
    version: int | None = None
    """The version of the weights that sampled its first token."""
    turn: int = 0
    tokens_left: float = 0.0
    """Tokens still to be sampled in this turn."""
    cache: object = None
    """The cache that holds its context, if any does."""
    engine: "SimulatedEngine | None" = None
    scored_at: float | None = None
    """When a local teacher is done with it."""

    @property
    def tokens(self) -> float:
        """Those after its prompt, once it has ended."""
        return self.episode.sampled + self.episode.observed


def distinct_tokens(group: Sequence[SimulatedRollout]) -> float:
    """What a packed pass over these episodes of one group computes, without the workload's preamble."""
    shape = group[0].group_shape
    return shape.prompt + shape.distinct * sum(rollout.tokens for rollout in group)


class SimulatedEngine:
    """Times continuous batching without running a model.

    Every running sequence gains a token in each decode step, so a request is stored as the step at which it
    ends.
    """

    def __init__(
        self,
        clock: Clock,
        costs: Costs,
        limit: int,
        preamble: float,
        on_turn_end: Callable[[SimulatedRollout], None],
    ) -> None:
        self._clock = clock
        self._costs = costs
        self._limit = limit
        self._preamble = preamble
        self._on_turn_end = on_turn_end
        self._running: list[tuple[float, int, SimulatedRollout]] = []
        self._waiting: list[tuple[int, int, SimulatedRollout]] = []
        self._cache: set[int] = set()
        """The groups whose prompts it holds."""
        self._decode_steps = 0.0
        self._updated = 0.0
        self._pause_left = 0.0
        self._timer = 0
        """Counts the timers set. Only the newest one is still valid."""
        self.version = 0
        self.episodes = 0
        self.busy_seconds = 0.0
        self.sampled = 0.0

    def submit(self, rollout: SimulatedRollout) -> None:
        self._advance()
        rollout.engine = self
        heapq.heappush(self._waiting, (rollout.slot.group.id, rollout.slot.id, rollout))
        self._admit()

    def cancel(self, rollout: SimulatedRollout) -> None:
        self._advance()
        self._running = sorted(entry for entry in self._running if entry[2] is not rollout)
        self._waiting = sorted(entry for entry in self._waiting if entry[2] is not rollout)
        self._admit()

    def interrupt(self, seconds: float) -> list[SimulatedRollout]:
        """Abort and return every request, drop the cache, and pause for `seconds`."""
        self._advance()
        for end, _, rollout in self._running:
            rollout.tokens_left = max(0.0, end - self._decode_steps)
        aborted = [entry[2] for entry in self._running] + [entry[2] for entry in self._waiting]
        self._running = []
        self._waiting = []
        self._cache = set()
        self._pause_left = seconds
        self._timer += 1
        return aborted

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def delay(self, seconds: float) -> None:
        self._advance()
        self._pause_left += seconds
        self._admit()

    @property
    def _seconds_per_token(self) -> float:
        return self._costs.decode_seconds + self._costs.token_seconds * len(self._running)

    def _advance(self) -> None:
        elapsed = self._clock.now - self._updated
        self._updated = self._clock.now
        paused = min(elapsed, self._pause_left)
        self._pause_left -= paused
        self.busy_seconds += elapsed if self._running else paused
        if self._running:
            decode_steps = (elapsed - paused) / self._seconds_per_token
            self._decode_steps += decode_steps
            self.sampled += decode_steps * len(self._running)

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._limit:
            group, id, rollout = heapq.heappop(self._waiting)
            self._pause_left += self._costs.prefill_seconds * self._uncached(rollout, group)
            rollout.version = self.version if rollout.version is None else rollout.version
            heapq.heappush(self._running, (self._decode_steps + rollout.tokens_left, id, rollout))
        self._timer += 1
        if self._running:
            seconds = (
                self._pause_left
                + max(0.0, self._running[0][0] - self._decode_steps) * self._seconds_per_token
            )
            self._clock.at(self._clock.now + seconds, self._finish, self._timer)

    def _uncached(self, rollout: SimulatedRollout, group: int) -> float:
        episode = rollout.episode
        tokens = 0.0 if self._cache else self._preamble
        if group not in self._cache:
            self._cache.add(group)
            tokens += rollout.group_shape.prompt
        result = episode.observed / max(1, rollout.turns - 1)
        if rollout.cache is self._cache:
            own = result
        else:
            own = (
                result * rollout.turn
                + episode.sampled / rollout.turns * (rollout.turn + 1)
                - rollout.tokens_left
            )
        rollout.cache = self._cache
        return tokens + own * rollout.group_shape.distinct

    def _finish(self, timer: int) -> None:
        if timer == self._timer:
            self._advance()
            _, _, rollout = heapq.heappop(self._running)
            rollout.engine = None
            self._admit()
            self._on_turn_end(rollout)
