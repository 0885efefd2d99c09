"""Has the trainer's devices generate while the buffer has no batch to give."""

import asyncio
import math
import time
from functools import partial
from typing import NamedTuple, Protocol

from freewheel.config.recipe import Recipe
from freewheel.engines.remote import WorkerEngine
from freewheel.engines.router import Router
from freewheel.runtime.concurrency import run_concurrently
from freewheel.schedule.colocation_policy import ColocationPolicy
from freewheel.schedule.lending_trials import LendingTrials, StepMeasurement
from freewheel.schedule.rollout_batch import RolloutBatch
from freewheel.store.journal import Journal
from freewheel.weight_sync.publisher import WeightPublisher
from freewheel.workers.colocated_engines import ColocatedEngines


class BatchSource(Protocol):
    """What the trainer waits for: the rollout loop."""

    @property
    def has_batch(self) -> bool: ...

    async def next_batch(self) -> RolloutBatch: ...


class _StepStart(NamedTuple):
    """The moment at which the engines had a version, from which that version's step is measured."""

    version: int
    time: float
    sampled: int
    lends: bool


class Colocation:
    """Adds the colocated engines to the router when `ColocationPolicy` says so, and takes them out again.

    It also measures each step for that policy.
    """

    def __init__(
        self,
        recipe: Recipe,
        colocated: ColocatedEngines,
        router: Router,
        publisher: WeightPublisher,
        journal: Journal,
        *,
        is_only_engine: bool,
    ) -> None:
        self.is_only_engine = is_only_engine
        self._colocated = colocated
        self._router = router
        self._publisher = publisher
        self._journal = journal
        self._last_step = recipe.run.steps
        self._policy = ColocationPolicy(recipe.schedule, has_engines=not is_only_engine)
        self._engines: list[WorkerEngine] = []
        self._step_start: _StepStart | None = None
        self._waited = 0.0

    async def next_batch(self, rollouts: BatchSource, version: int) -> RolloutBatch:
        """The devices may still be generating when this returns: call `stop_generating` before training."""
        lends = self._policy.lends
        if self._policy.trials:
            self._publisher.when_synced(
                partial(self._measure, self._policy.trials, version, lends, self._waited)
            )
        if self.is_only_engine:
            await self.start_generating(version)
        if rollouts.has_batch:
            self._waited = 0.0
            return await rollouts.next_batch()
        waiting = asyncio.ensure_future(rollouts.next_batch())
        await run_concurrently(waiting, beside=[self._keep_generating(version)] if lends else [])
        self._waited = waiting.result().batch.waited
        self._policy.note_wait(self._waited)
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
        await asyncio.sleep(self._policy.delay)
        while True:
            engines = await self.start_generating(version)
            deaths = [engine.worker.death for engine in engines]
            await asyncio.wait(deaths, return_when=asyncio.FIRST_COMPLETED)

    def _measure(self, trials: LendingTrials, version: int, lends: bool, waited: float) -> None:
        """Runs once a sync has ended, because it is the sync that makes unfinished turns report their tokens.

        `waited` belongs to the step that has ended, and `lends` to the one that begins.
        """
        start = self._step_start
        end = _StepStart(version, time.monotonic(), self._router.counts.sampled, lends)
        self._step_start = end
        if start is None or start.version != version - 1:  # or there was a rollback
            return
        paid = trials.pays
        tokens = end.sampled - start.sampled
        steps_left = self._last_step - version
        trials.note_step(StepMeasurement(start.lends, end.time - start.time, waited, tokens, steps_left))
        if trials.pays != paid:
            change = "generate again while they wait" if trials.pays else "no longer generate"
            finding = f"lending ran at {math.exp(trials.gain):.2f} times the speed of not lending"
            self._journal.event("lending", f"The trainer's devices {change}: in trials, {finding}.")
