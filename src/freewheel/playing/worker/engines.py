"""Samples on the engines that the controller's router assigns, over connections of the worker's own."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from freewheel.engines.protocol import Completion, EngineLost, Request
from freewheel.engines.remote import WorkerEngine
from freewheel.engines.router import TurnSampler
from freewheel.errors import RunError
from freewheel.playing.api import EngineAddress
from freewheel.runtime.peers.client import connect_to_peer

RETRY_SECONDS = 0.2
SAME_OUTAGE_SECONDS = 30.0
"""Failures to connect that are further apart don't add up."""
REMOVED_SECONDS = 1.0
"""How long a removed engine gets to return what it has sampled. A request that reached a rank only after its
step had begun would otherwise wait for that whole step."""


class EngineLink:
    """The connection to one engine. It is opened by the first request, and again after it has broken."""

    def __init__(self, engine: EngineAddress, key: bytes, patience: float) -> None:
        self._engine = engine
        self._key = key
        self._patience = patience
        self._opening: asyncio.Task[None] | None = None
        self._open: WorkerEngine | None = None
        self._failing_since = 0.0
        self._last_failure = -math.inf
        self._is_closed = False

    async def generate(self, request: Request) -> Completion:
        if self._open is None or self._open.is_lost:
            await self._connect()
        if self._open is None:
            raise EngineLost(f"The {self._engine.name} can't be reached.")
        return await self._open.generate(request)

    def close(self) -> None:
        self._is_closed = True
        if self._opening:
            self._opening.cancel()
        if self._open:
            self._open.worker.disconnect()

    async def _connect(self) -> None:
        if self._is_closed:
            return
        if self._opening is None or self._opening.done():
            self._opening = asyncio.create_task(self._try_to_open())
        opening = self._opening
        await asyncio.wait([opening])
        if not opening.cancelled():
            opening.result()

    async def _try_to_open(self) -> None:
        engine = self._engine
        self._open = None
        if time.monotonic() - self._last_failure > SAME_OUTAGE_SECONDS:
            self._failing_since = time.monotonic()
        try:
            self._open = WorkerEngine(await connect_to_peer(engine.name, engine.address, self._key))
            self._last_failure = -math.inf
        except OSError as error:
            self._last_failure = time.monotonic()
            # By then the controller would have removed an engine that had died.
            if self._last_failure - self._failing_since > self._patience:
                host, port = engine.address
                raise RunError(
                    f"It can't reach the {engine.name} at {host}, port {port} ({str(error) or 'no answer'}), "
                    "although the controller can. Let the nodes connect to each other on any port."
                ) from None
            await asyncio.sleep(RETRY_SECONDS)


class AssignedEngines(TurnSampler[EngineLink]):
    """A group's assignment holds until the router changes. So the controller hears of groups, not turns."""

    def __init__(self, ask: Callable[[int], None], key: bytes, patience: float) -> None:
        """`ask` has the controller call `assign` for a group."""
        super().__init__()
        self._ask = ask
        self._key = key
        self._patience = patience
        self._links: dict[int, EngineLink] = {}
        self._episodes: Counter[int] = Counter()
        self._assigned: dict[int, EngineLink] = {}
        self._asked: dict[int, asyncio.Event] = {}

    @contextmanager
    def episode(self, key: int) -> Iterator[None]:
        self._episodes[key] += 1
        try:
            yield
        finally:
            self._episodes[key] -= 1
            if not self._episodes[key]:
                del self._episodes[key]
                self._assigned.pop(key, None)
                self._asked.pop(key, None)

    async def ready_engine(self, key: int) -> EngineLink:
        while key not in self._assigned:
            if key not in self._asked:
                self._asked[key] = asyncio.Event()
                self._ask(key)
            await self._asked[key].wait()
        return self._assigned[key]

    def note_interruption(self, key: int, engine: EngineLink, *, is_lost: bool) -> None:
        """The engine's news may have come before the controller's."""
        if self._assigned.get(key) is engine:
            del self._assigned[key]

    def assign(self, key: int, engine: EngineAddress) -> None:
        if key not in self._asked:  # its episodes have ended meanwhile
            return
        if engine.number not in self._links:
            self._links[engine.number] = EngineLink(engine, self._key, self._patience)
        self._assigned[key] = self._links[engine.number]
        self._asked.pop(key).set()

    def forget_assignments(self) -> None:
        self._assigned.clear()

    def remove(self, number: int) -> None:
        if number in self._links:
            asyncio.get_running_loop().call_later(REMOVED_SECONDS, self._links.pop(number).close)
