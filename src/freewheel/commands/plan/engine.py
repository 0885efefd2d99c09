"""A simulated engine: a batch whose sequences all advance together, ever more slowly as it fills."""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from freewheel.commands.plan.costs import Costs
from freewheel.commands.plan.workload import Play, Sample
from freewheel.schedule.groups import Slot


class Clock:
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
class Rollout:
    slot: Slot
    sample: Sample
    play: Play
    turns: int
    version: int | None = None
    """That of its first token."""
    turn: int = 0
    left: float = 0.0
    """Tokens still to be sampled in this turn."""
    cache: object = None
    """The cache that holds its context, if any does."""
    engine: "Engine | None" = None


class Engine:
    def __init__(
        self, clock: Clock, costs: Costs, limit: int, preamble: float, done: Callable[[Rollout], None]
    ) -> None:
        self._clock, self._costs, self._limit, self._preamble, self._done = (
            clock,
            costs,
            limit,
            preamble,
            done,
        )
        self._running: list[tuple[float, int, Rollout]] = []
        self._waiting: list[tuple[int, int, Rollout]] = []
        self._cache: set[int] = set()
        """The groups whose prompts it holds."""
        self._depth = self._updated = self._owed = 0.0
        self._alarm = 0
        self.version = self.episodes = 0
        self.busy_seconds = 0.0

    def submit(self, rollout: Rollout) -> None:
        self._catch_up()
        rollout.engine = self
        heapq.heappush(self._waiting, (rollout.slot.group.id, rollout.slot.id, rollout))
        self._admit()

    def cancel(self, rollout: Rollout) -> None:
        self._catch_up()
        self._running = sorted(each for each in self._running if each[2] is not rollout)
        self._waiting = sorted(each for each in self._waiting if each[2] is not rollout)
        self._admit()

    def interrupt(self, seconds: float) -> list[Rollout]:
        """Hand every request back, drop the cache, and be busy for so long."""
        self._catch_up()
        for end, _, rollout in self._running:
            rollout.left = max(0.0, end - self._depth)
        handed = [each[2] for each in self._running] + [each[2] for each in self._waiting]
        self._running, self._waiting, self._cache, self._owed = [], [], set(), seconds
        self._alarm += 1
        return handed

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def hold_up(self, seconds: float) -> None:
        self._catch_up()
        self._owed += seconds
        self._admit()

    @property
    def _seconds_a_token(self) -> float:
        return self._costs.decode_seconds + self._costs.token_seconds * len(self._running)

    def _catch_up(self) -> None:
        elapsed, self._updated = self._clock.now - self._updated, self._clock.now
        paid = min(elapsed, self._owed)
        self._owed -= paid
        self.busy_seconds += elapsed if self._running else paid
        if self._running:
            self._depth += (elapsed - paid) / self._seconds_a_token

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._limit:
            group, id, rollout = heapq.heappop(self._waiting)
            self._owed += self._costs.prefill_seconds * self._uncached(rollout, group)
            rollout.version = self.version if rollout.version is None else rollout.version
            heapq.heappush(self._running, (self._depth + rollout.left, id, rollout))
        self._alarm += 1
        if self._running:
            seconds = self._owed + max(0.0, self._running[0][0] - self._depth) * self._seconds_a_token
            self._clock.at(self._clock.now + seconds, self._finish, self._alarm)

    def _uncached(self, rollout: Rollout, group: int) -> float:
        play, tokens = rollout.play, 0.0 if self._cache else self._preamble
        if group not in self._cache:
            self._cache.add(group)
            tokens += rollout.sample.prompt
        result = play.observed / max(1, rollout.turns - 1)
        if rollout.cache is self._cache:
            own = result
        else:
            own = result * rollout.turn + play.sampled / rollout.turns * (rollout.turn + 1) - rollout.left
        rollout.cache = self._cache
        return tokens + own * rollout.sample.distinct

    def _finish(self, alarm: int) -> None:
        if alarm == self._alarm:
            self._catch_up()
            _, _, rollout = heapq.heappop(self._running)
            rollout.engine = None
            self._admit()
            self._done(rollout)
