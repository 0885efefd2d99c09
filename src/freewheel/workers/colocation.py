"""Lends the trainer's devices to the router while the buffer has no batch to give."""

import asyncio

from freewheel.controller.rollout_loop import RolloutLoop
from freewheel.engines.remote import WorkerEngine
from freewheel.engines.router import Router
from freewheel.runtime.concurrency import run_concurrently
from freewheel.schedule.colocation_policy import ColocationPolicy
from freewheel.schedule.rollout_batch import RolloutBatch
from freewheel.workers.colocated_engines import ColocatedEngines


class Colocation:
    def __init__(
        self, loan: ColocatedEngines, router: Router, *, enabled: bool, is_only_engine: bool
    ) -> None:
        self._loan, self._router, self._enabled = loan, router, enabled
        self.is_only_engine = is_only_engine
        self._policy = ColocationPolicy()
        self._engines: list[WorkerEngine] = []

    async def next_batch(self, rollouts: RolloutLoop, version: int) -> RolloutBatch:
        """The devices may still be lent when this returns: call `reclaim` before training."""
        if self.is_only_engine:
            await self.lend(version)
        if not self._enabled or rollouts.has_batch:
            return await rollouts.next_batch()
        taking = asyncio.ensure_future(rollouts.next_batch())
        await run_concurrently(taking, beside=[self._stand_by(version)])
        self._policy.note_wait(taking.result().batch.waited)
        return taking.result()

    async def reclaim(self) -> None:
        while self._engines:
            self._router.remove(self._engines.pop())
        await self._loan.close(self._policy.note_switch)

    async def lend(self, version: int) -> list[WorkerEngine]:
        """Unless they are lent already. If one that was lent has died, all are lent afresh."""
        if not self._engines or any(each.is_lost for each in self._engines):
            await self.reclaim()
            self._engines = [*map(WorkerEngine, await self._loan.open(version))]
            for engine in self._engines:
                self._router.borrow(engine)
        return self._engines

    async def _stand_by(self, version: int) -> None:
        await asyncio.sleep(0 if self.is_only_engine else self._policy.delay)
        while True:
            deaths = [each.worker.death for each in await self.lend(version)]
            await asyncio.wait(deaths, return_when=asyncio.FIRST_COMPLETED)
