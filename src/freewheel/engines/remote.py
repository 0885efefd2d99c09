"""An engine that runs in a worker process: its calls, and the `Engine` that the router sees."""

import asyncio
import itertools
from collections.abc import Awaitable, Sequence
from typing import Protocol

from freewheel.engines.protocol import Completion, EngineLost, Request
from freewheel.records import Snapshot
from freewheel.runtime.service import Result
from freewheel.runtime.worker import Client, WorkerDied


class GenerationApi(Protocol):
    """The calls of any worker that samples: an engine, or a trainer's rank while it is colocated."""

    async def generate(self, request_id: int, request: Request) -> Completion: ...

    async def score(
        self, request_id: int, tokens: Sequence[int], count: int, temperature: float
    ) -> list[float]:
        """The log-probabilities of the last `count` tokens."""

    async def cancel(self, request_id: int) -> None: ...

    async def load(self, snapshot: Snapshot) -> None:
        """Switch weights. Running requests return at once with what they have, as `abort`."""


class WorkerEngine:
    """Makes a worker an `Engine`: it passes cancellations on, and turns its death into `EngineLost`."""

    def __init__(self, worker: Client[GenerationApi]) -> None:
        self.worker = worker
        self._request_ids = itertools.count()

    @property
    def is_lost(self) -> bool:
        return self.worker.is_dead

    async def generate(self, request: Request) -> Completion:
        request_id = next(self._request_ids)
        try:
            return await _unless_lost(self.worker.call(GenerationApi.generate, request_id, request))
        except asyncio.CancelledError:
            self.worker.tell(GenerationApi.cancel, request_id)
            raise

    async def score(self, tokens: Sequence[int], count: int, temperature: float) -> list[float]:
        request_id = next(self._request_ids)
        return await _unless_lost(
            self.worker.call(GenerationApi.score, request_id, tokens, count, temperature)
        )

    async def load(self, snapshot: Snapshot) -> None:
        await _unless_lost(self.worker.call(GenerationApi.load, snapshot))


async def _unless_lost(reply: Awaitable[Result]) -> Result:
    try:
        return await reply
    except WorkerDied as death:
        raise EngineLost(str(death)) from None
