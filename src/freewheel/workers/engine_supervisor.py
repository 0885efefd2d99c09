"""Keeps one place in the router filled."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from freewheel.engines.remote import WorkerEngine
from freewheel.engines.router import Router
from freewheel.runtime.worker import Worker, WorkerDied
from freewheel.weight_sync.publisher import WeightPublisher


class EngineSupervisor:
    """Waits for its engine to die."""

    def __init__(
        self,
        worker: Worker,
        restart: Callable[[Worker], Awaitable[Worker]],
        router: Router,
        publisher: WeightPublisher,
    ) -> None:
        self._restart, self._router, self._publisher = restart, router, publisher
        self.worker, self.engine = worker, WorkerEngine(worker)
        self._replaced = asyncio.Event()
        publisher.enlist(self.engine)

    async def synced(self) -> WorkerEngine:
        """Its engine, once that is up and has the current weights."""
        while self.engine.is_lost:
            self._replaced.clear()
            await self._replaced.wait()
        await self._router.synced(engine := self.engine)
        return engine

    async def run(self) -> None:
        while True:
            await asyncio.shield(self.worker.death)
            self._router.remove(self.engine)
            self.worker = await self._restart(self.worker)
            with suppress(WorkerDied):
                await self.worker.report()  # it joins once it has loaded, so that no sync waits for that
                await self._publisher.catch_up(engine := WorkerEngine(self.worker))
                self.engine = engine
                self._replaced.set()
