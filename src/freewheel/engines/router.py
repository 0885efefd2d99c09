"""Spreads episodes over engines, and carries their requests across weight syncs."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from freewheel.engines.protocol import Completion, Engine, EngineLost, Request, TokenSource
from freewheel.records import Snapshot

Result = TypeVar("Result")
Chosen = TypeVar("Chosen", bound=TokenSource)


@dataclass
class TokenCounts:
    """Running totals for the metrics. Of the `prompt` tokens, those that no cache held were `prefilled`."""

    sampled: int = 0
    prompt: int = 0
    prefilled: int = 0


def env_share(episode_seconds: float, request_seconds: float) -> float | None:
    """The share of episodes' time that was not spent waiting for tokens. None until one has ended."""
    return max(0.0, 1 - request_seconds / episode_seconds) if episode_seconds else None


class TurnSampler(ABC, Generic[Chosen]):
    """Samples whole turns, on whichever engines a subclass chooses."""

    def __init__(self) -> None:
        self.counts = TokenCounts()
        self.request_seconds = 0.0

    @abstractmethod
    async def ready_engine(self, key: int) -> Chosen: ...

    @abstractmethod
    def note_interruption(self, key: int, engine: Chosen, *, is_lost: bool) -> None:
        """The engine has aborted a request, or was lost with it."""

    async def generate(self, key: int, request: Request) -> Completion:
        """Sample until a stop token or the budget. After an abort, go on with what is left of the budget."""
        started = time.monotonic()
        try:
            return await self._generate(key, request)
        finally:
            self.request_seconds += time.monotonic() - started

    async def _generate(self, key: int, request: Request) -> Completion:
        whole = Completion()
        remainder = request
        self.counts.prompt += len(request.prompt)
        while True:
            engine = await self.ready_engine(key)
            try:
                part = await engine.generate(remainder)
            except EngineLost:
                self.note_interruption(key, engine, is_lost=True)
                continue
            whole.extend(part)
            self.counts.sampled += len(part.tokens)
            self.counts.prefilled += part.prefilled
            if part.finish != "abort":
                return whole
            self.note_interruption(key, engine, is_lost=False)
            remainder = request.remainder(whole)


class Router(TurnSampler[Engine]):
    """Episodes with one key, such as a group's, stay on one engine, where their prefix is cached.

    The requests of an engine that is lost go to the others, or wait for one to be added. So whoever owns the
    engines must replace a lost one or cancel the work.
    """

    def __init__(self, engines: Sequence[Engine]) -> None:
        super().__init__()
        self.on_change: Callable[[Engine | None], None] = lambda removed: None
        """Called whenever an episode may have to move to another engine, or wait for a sync."""
        self._engines = list(engines)
        self._dedicated = list(engines)
        """The engines that are not colocated with a trainer's rank, and so need weight syncs."""
        self._added = asyncio.Event()
        self._snapshot: Snapshot | None = None
        self._loading: dict[Engine, asyncio.Task[None]] = {}
        self._assignments: dict[int, Engine] = {}
        self._episodes: Counter[int] = Counter()
        self._assigned_episodes: Counter[Engine] = Counter()
        """How many episodes are assigned to each engine."""
        self.episode_seconds = 0.0

    @property
    def env_share(self) -> float | None:
        return env_share(self.episode_seconds, self.request_seconds)

    @contextmanager
    def episode(self, key: int) -> Iterator[None]:
        """Counts an episode toward its engine's load, also while it waits for a tool."""
        self._count_episodes(key, +1)
        started = time.monotonic()
        try:
            yield
        finally:
            self.episode_seconds += time.monotonic() - started
            self._count_episodes(key, -1)
            self.release_if_idle(key)

    def release_if_idle(self, key: int) -> None:
        if not self._episodes[key]:
            self._episodes.pop(key, None)
            self._assignments.pop(key, None)

    def note_interruption(self, key: int, engine: Engine, *, is_lost: bool) -> None:
        if is_lost:
            self.remove(engine)

    async def call_any_engine(self, call: Callable[[Engine], Awaitable[Result]]) -> Result | None:
        """Call any engine that has the current weights. None if there is none: no step waits for one."""
        while self._engines:
            engine = self._least_loaded(self._dedicated or self._engines)
            await self.wait_until_synced(engine)
            try:
                return await call(engine)
            except EngineLost:
                self.remove(engine)
        return None

    def add(self, engine: Engine, snapshot: Snapshot | None = None) -> None:
        """Add a dedicated engine. Before any request it loads the current weights, or `snapshot`."""
        self._dedicated.append(engine)
        if self._snapshot is not None:
            self._loading[engine] = asyncio.create_task(self._sync(engine, snapshot or self._snapshot))
        self.add_colocated(engine)

    def add_colocated(self, engine: Engine) -> None:
        """Add an engine that already has the current weights, and give it a fair share of the groups."""
        self._engines.append(engine)
        for key in list(self._assignments)[:: len(self._engines)]:
            self._unassign(key)
        self._added.set()
        self.on_change(None)

    def remove(self, engine: Engine) -> None:
        """Send it nothing more. When it aborts its requests, they go on elsewhere."""
        self._dedicated = [other for other in self._dedicated if other is not engine]
        self._engines = [other for other in self._engines if other is not engine]
        keys = [key for key, assigned in self._assignments.items() if assigned is engine]
        for key in keys:
            self._unassign(key)
        self._assigned_episodes.pop(engine, None)
        self.on_change(engine)

    def load(self, snapshot: Snapshot) -> "asyncio.Future[list[None]]":
        """Start a sync. From this moment no request starts under older weights."""
        self._snapshot = snapshot
        self._loading = {
            engine: asyncio.create_task(self._sync(engine, snapshot)) for engine in self._dedicated
        }
        if snapshot.revision == snapshot.version and not snapshot.keeps_cache:
            # The caches are about to be dropped, so it costs nothing to reassign the episodes.
            self._assignments.clear()
            self._assigned_episodes.clear()
        self.on_change(None)
        return asyncio.gather(*self._loading.values())

    async def _sync(self, engine: Engine, snapshot: Snapshot) -> None:
        try:
            await engine.load(snapshot)
        except EngineLost:
            self.remove(engine)

    async def ready_engine(self, key: int) -> Engine:
        while not self._engines:
            self._added.clear()
            await self._added.wait()
        engine = self._assign(key)
        await self.wait_until_synced(engine)
        return engine

    async def wait_until_synced(self, engine: Engine) -> None:
        # A loop, since another sync may start during the wait.
        while engine in self._loading and not self._loading[engine].done():
            await asyncio.wait([self._loading[engine]])

    async def wait_until_all_synced(self) -> None:
        """That includes the engines which were added after the last sync began."""
        for engine in list(self._loading):
            await self.wait_until_synced(engine)

    def _least_loaded(self, engines: Sequence[Engine]) -> Engine:
        return min(engines, key=self._assigned_episodes.__getitem__)

    def _assign(self, key: int) -> Engine:
        if key not in self._assignments:
            engine = self._least_loaded(self._engines)
            self._assignments[key] = engine
            self._assigned_episodes[engine] += self._episodes[key]
        return self._assignments[key]

    def _unassign(self, key: int) -> None:
        engine = self._assignments.pop(key)
        self._assigned_episodes[engine] -= self._episodes[key]

    def _count_episodes(self, key: int, change: int) -> None:
        self._episodes[key] += change
        if key in self._assignments:
            self._assigned_episodes[self._assignments[key]] += change
