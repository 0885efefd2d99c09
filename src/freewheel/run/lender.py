"""Lends the trainer's device to the router while the buffer has no batch to give."""

import asyncio

from freewheel.engines.remote import WorkerEngine
from freewheel.engines.router import Router
from freewheel.run.rollout_loop import Harvest, RolloutLoop
from freewheel.runtime.worker import Worker
from freewheel.schedule.lending import LendingPolicy


class Lender:
    def __init__(self, trainer: Worker, router: Router, *, enabled: bool, is_only_engine: bool) -> None:
        self._trainer, self._router, self._enabled = trainer, router, enabled
        self.is_only_engine = is_only_engine
        self._engine, self._policy = WorkerEngine(trainer), LendingPolicy()
        self._lent = False

    async def next_batch(self, rollouts: RolloutLoop, version: int) -> Harvest:
        """The device may still be lent when this returns: call `reclaim` before training."""
        if self.is_only_engine:
            self._lend(version)
        if self.is_only_engine or not self._enabled or rollouts.has_batch:
            return await rollouts.next_batch()
        lending = asyncio.get_running_loop().call_later(self._policy.delay, self._lend, version)
        try:
            harvest = await rollouts.next_batch()
        finally:
            lending.cancel()
        self._policy.note_wait(harvest.batch.waited)
        return harvest

    def reclaim(self) -> None:
        """Calls reach the trainer in order, so a step may follow at once."""
        if self._lent:
            self._lent = False
            self._router.give_back(self._engine)
            self._trainer.call("reclaim").add_done_callback(self._note_cost)

    def _lend(self, version: int) -> None:
        self._lent = True
        self._trainer.tell("lend", version)
        self._router.borrow(self._engine)

    def _note_cost(self, seconds: asyncio.Future[float]) -> None:
        if seconds.exception() is None:  # a dead trainer is reported by the step that follows
            self._policy.note_switch(seconds.result())
