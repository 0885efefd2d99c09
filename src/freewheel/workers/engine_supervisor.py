"""Replaces an engine when it dies."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from freewheel.engines.remote import WorkerEngine
from freewheel.engines.router import Router
from freewheel.runtime.worker import Client, WorkerDied
from freewheel.weight_sync.publisher import WeightPublisher
from freewheel.workers.api import EngineApi
from freewheel.workers.restarts import RestartPolicy


class EngineSupervisor:
    """Keeps one of the router's engines alive. The run goes on with the others while it is replaced."""

    def __init__(
        self,
        worker: Client[EngineApi],
        replace_worker: Callable[[Client[EngineApi]], Awaitable[Client[EngineApi]]],
        restarts: RestartPolicy,
        router: Router,
        publisher: WeightPublisher,
    ) -> None:
        self.worker = worker
        self._engine = WorkerEngine(worker)
        self._replace_worker = replace_worker
        self._restarts = restarts
        self._router = router
        self._publisher = publisher
        self._replaced = asyncio.Event()
        publisher.add_engine(worker, self._engine)

    async def run(self) -> None:
        """Waits for its engine to die. It ends only by raising."""
        await self._restarts.supervise(self.worker.name, lambda: self.worker.raise_on_death(), self._restart)

    async def wait_until_synced(self) -> WorkerEngine:
        """The supervised engine, once it is up and has the current weights."""
        while self._engine.is_lost:
            self._replaced.clear()
            await self._replaced.wait()
        engine = self._engine
        await self._router.wait_until_synced(engine)
        return engine

    async def _restart(self) -> None:
        self._router.remove(self._engine)
        self.worker = await self._replace_worker(self.worker)
        self._restarts.report_started([self.worker])
        with suppress(WorkerDied):  # that is its next failure
            await self.worker.ping()  # it joins once it has loaded, so that no sync waits for that
            engine = WorkerEngine(self.worker)
            await self._publisher.add_replacement(self.worker, engine)
            self._engine = engine
            self._replaced.set()
