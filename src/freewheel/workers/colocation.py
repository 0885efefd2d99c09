"""Has the trainer's devices generate while the buffer has no batch to give."""

import asyncio
from typing import Protocol

from freewheel.engines.remote import WorkerEngine
from freewheel.engines.router import Router
from freewheel.runtime.concurrency import run_concurrently
from freewheel.schedule.colocation_policy import ColocationPolicy
from freewheel.schedule.rollout_batch import RolloutBatch
from freewheel.workers.colocated_engines import ColocatedEngines


class BatchSource(Protocol):
    """What the trainer waits for: the rollout loop."""

    @property
    def has_batch(self) -> bool: ...

    async def next_batch(self) -> RolloutBatch: ...


class Colocation:
    """Adds the colocated engines to the router when `ColocationPolicy` says so, and takes them out again."""

    def __init__(
        self, colocated: ColocatedEngines, router: Router, *, enabled: bool, is_only_engine: bool
    ) -> None:
        self.is_only_engine = is_only_engine
        self._colocated = colocated
        self._router = router
        self._enabled = enabled
        self._policy = ColocationPolicy()
        self._engines: list[WorkerEngine] = []

    async def next_batch(self, rollouts: BatchSource, version: int) -> RolloutBatch:
        """The devices may still be generating when this returns: call `stop_generating` before training."""
        if self.is_only_engine:
            await self.start_generating(version)
        if not self._enabled or rollouts.has_batch:
            return await rollouts.next_batch()
        waiting = asyncio.ensure_future(rollouts.next_batch())
        await run_concurrently(waiting, beside=[self._keep_generating(version)])
        self._policy.note_wait(waiting.result().batch.waited)
        return waiting.result()

    async def start_generating(self, version: int) -> list[WorkerEngine]:
        """Unless they are generating already. If one of them has died, all start afresh."""
        if not self._engines or any(engine.is_lost for engine in self._engines):
            await self.stop_generating()
            workers = await self._colocated.start(version)
            self._engines = [WorkerEngine(worker) for worker in workers]
            for engine in self._engines:
                self._router.add_colocated(engine)
        return self._engines

    async def stop_generating(self) -> None:
        while self._engines:
            self._router.remove(self._engines.pop())
        await self._colocated.stop(self._policy.note_switch)

    async def _keep_generating(self, version: int) -> None:
        await asyncio.sleep(0 if self.is_only_engine else self._policy.delay)
        while True:
            engines = await self.start_generating(version)
            deaths = [engine.worker.death for engine in engines]
            await asyncio.wait(deaths, return_when=asyncio.FIRST_COMPLETED)
