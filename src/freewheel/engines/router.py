"""Spreads episodes over engines, and carries their requests across weight syncs."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

from freewheel.engines.protocol import Completion, Engine, EngineLost, Request
from freewheel.records import Snapshot

Answer = TypeVar("Answer")


@dataclass
class TokenCounts:
    sampled: int = 0
    prompt: int = 0
    prefilled: int = 0


class Router:
    """Episodes with one key, such as a group's, stay on one engine, where their prefix is cached.

    The requests of an engine that is lost go to the others, or wait for one to be added. So whoever owns the
    engines must replace a lost one or cancel the work.
    """

    def __init__(self, engines: Sequence[Engine]) -> None:
        self._dedicated, self._engines = list(engines), list(engines)
        self._added = asyncio.Event()
        self._snapshot: Snapshot | None = None
        self._loading: dict[Engine, asyncio.Task[None]] = {}
        self._homes: dict[int, Engine] = {}
        self._episodes: Counter[int] = Counter()
        self._load: Counter[Engine] = Counter()
        self.counts = TokenCounts()

    @contextmanager
    def episode(self, key: int) -> Iterator[None]:
        """Counts an episode toward its engine's load, also while it waits for a tool."""
        self._count(key, +1)
        try:
            yield
        finally:
            self._count(key, -1)
            if not self._episodes[key]:
                del self._episodes[key]
                self._homes.pop(key, None)

    async def generate(self, key: int, request: Request) -> Completion:
        """Sample until a stop token or the budget. After an abort, go on with what is left of the budget."""
        whole = Completion()
        rest = request
        self.counts.prompt += len(request.prompt)
        while True:
            engine = await self._ready(lambda: self._home(key))
            try:
                part = await engine.generate(rest)
            except EngineLost:
                self.remove(engine)
                continue
            whole.tokens += part.tokens
            whole.logprobs += part.logprobs
            whole.versions += part.versions
            whole.supports += part.supports
            whole.routes += part.routes
            whole.prefilled += part.prefilled
            self.counts.sampled += len(part.tokens)
            self.counts.prefilled += part.prefilled
            if part.finish != "abort":
                whole.finish = part.finish
                return whole
            left = request.max_tokens - len(whole.tokens)
            rest = replace(request, prompt=[*request.prompt, *whole.tokens], max_tokens=left)
            if whole.routes:  # those that led to the tokens so far stand, whatever new weights would choose
                rest = replace(rest, routes_from=len(rest.prompt) - 1)

    async def probe(self, ask: Callable[[Engine], Awaitable[Answer]]) -> Answer | None:
        """Ask any engine that has the current weights. None if there is none: no step waits for one."""
        while engines := self._dedicated or self._engines:
            engine = min(engines, key=self._load.__getitem__)
            await self.wait_until_synced(engine)
            try:
                return await ask(engine)
            except EngineLost:
                self.remove(engine)
        return None

    def add(self, engine: Engine) -> None:
        """Take on an engine of its own. It gets the current weights before any request."""
        self._dedicated.append(engine)
        if self._snapshot is not None:
            self._loading[engine] = asyncio.create_task(self._sync(engine, self._snapshot))
        self.add_colocated(engine)

    def add_colocated(self, engine: Engine) -> None:
        """Add an engine that already has the current weights, and give it a fair share of the groups."""
        self._engines.append(engine)
        for key in list(self._homes)[:: len(self._engines)]:
            self._unhome(key)
        self._added.set()

    def remove(self, engine: Engine) -> None:
        """Send it nothing more. When it aborts its requests, they go on elsewhere."""
        self._dedicated = [each for each in self._dedicated if each is not engine]
        self._engines = [each for each in self._engines if each is not engine]
        for key in [key for key, home in self._homes.items() if home is engine]:
            self._unhome(key)
        self._load.pop(engine, None)

    def load(self, snapshot: Snapshot) -> "asyncio.Future[list[None]]":
        """Start a sync. From this moment no request starts under older weights."""
        self._snapshot = snapshot
        self._loading = {each: asyncio.create_task(self._sync(each, snapshot)) for each in self._dedicated}
        if snapshot.revision == snapshot.version and not snapshot.keeps_cache:
            # The caches are about to be dropped, so it costs nothing to share the episodes out afresh.
            self._homes.clear()
            self._load.clear()
        return asyncio.gather(*self._loading.values())

    async def _sync(self, engine: Engine, snapshot: Snapshot) -> None:
        try:
            await engine.load(snapshot)
        except EngineLost:
            self.remove(engine)

    async def _ready(self, choose: Callable[[], Engine]) -> Engine:
        while not self._engines:
            self._added.clear()
            await self._added.wait()
        await self.wait_until_synced(engine := choose())
        return engine

    async def wait_until_synced(self, engine: Engine) -> None:
        while (loading := self._loading.get(engine)) and not loading.done():
            await asyncio.wait([loading])

    def _home(self, key: int) -> Engine:
        if key not in self._homes:
            self._homes[key] = min(self._engines, key=self._load.__getitem__)
            self._load[self._homes[key]] += self._episodes[key]
        return self._homes[key]

    def _unhome(self, key: int) -> None:
        self._load[self._homes.pop(key)] -= self._episodes[key]

    def _count(self, key: int, change: int) -> None:
        self._episodes[key] += change
        if key in self._homes:
            self._load[self._homes[key]] += change
