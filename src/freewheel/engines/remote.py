"""The controller's handle on an embedded engine in a worker process."""

import asyncio
import itertools
from collections.abc import Sequence

from freewheel.engines.protocol import Completion, Request
from freewheel.records import Snapshot
from freewheel.runtime.worker import Worker


class WorkerEngine:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._tickets = itertools.count()

    async def generate(self, request: Request) -> Completion:
        ticket = next(self._tickets)
        try:
            completion: Completion = await self._worker.call("generate", ticket, request)
        except asyncio.CancelledError:
            self._worker.tell("cancel", ticket)
            raise
        return completion

    async def score(self, tokens: Sequence[int], count: int, temperature: float) -> list[float]:
        return list(await self._worker.call("score", next(self._tickets), tokens, count, temperature))

    async def load(self, snapshot: Snapshot) -> None:
        await self._worker.call("load", snapshot)
