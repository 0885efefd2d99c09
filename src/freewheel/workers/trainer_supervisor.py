"""The trainer as the loops see it: one that can't die, since it is rebuilt from the redo log."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from freewheel.errors import RunError
from freewheel.records import Episode, StepRecord, StepResult, Trace
from freewheel.runtime.worker import WorkerDied
from freewheel.store.run_store import RunStore
from freewheel.workers.manager import describe_workers
from freewheel.workers.restarts import Restarts
from freewheel.workers.trainer_group import TrainerGroup

Answer = TypeVar("Answer")


class TrainerSupervisor:
    """`starts_at_zero` says that a new team has the weights that the run started from."""

    def __init__(
        self,
        team: TrainerGroup,
        replace: Callable[[TrainerGroup], Awaitable[TrainerGroup]],
        run_store: RunStore,
        restarts: Restarts,
        *,
        starts_at_zero: bool,
    ) -> None:
        self.team, self._replace, self._run_store, self._restarts = team, replace, run_store, restarts
        self._starts_at_zero = starts_at_zero
        self._version = run_store.steps.done
        self._is_mended = asyncio.Event()
        self._has_caught_up = self._is_dismissed = False

    async def run(self) -> None:
        """Waits for a rank to die."""
        while True:
            with suppress(WorkerDied):
                await self._catch_up()
                self._has_caught_up = True
                self._is_mended.set()
            death = await asyncio.shield(self.team.death)
            self._has_caught_up = False
            if not isinstance(death, WorkerDied):
                raise death
            if not self._is_dismissed:
                self._restarts.spend("trainer", death)
            self._is_dismissed = False
            self.team = await self._replace(self.team)
            self._run_store.journal.event("workers", describe_workers(self.team.members))

    @property
    def is_ready(self) -> bool:
        return self._has_caught_up and not self.team.is_dead

    async def ready(self) -> TrainerGroup:
        """A live team that holds the current version."""
        while not self.is_ready:
            self._is_mended.clear()
            await self._is_mended.wait()
        return self.team

    async def call(self, method: str, *args: Any) -> list[Any]:
        """Every rank's answer."""
        return await self._insist(lambda team: team.call(method, *args))

    async def logprobs(self, trace: Trace, temperature: float) -> list[float]:
        return list((await self.call("logprobs", trace, temperature))[0])

    async def step(self, record: StepRecord, episodes: Sequence[Episode]) -> StepResult:
        result = await self._insist(lambda team: team.step(record, [episode.traces for episode in episodes]))
        if not result.weights_are_finite:
            # An update can't be undone, so the log is made to say that it never happened.
            self._run_store.steps.record(replace(record, updates=[], probe=None))
            await self.rebuild(record.step)
            return StepResult(non_finite_updates=result.applied_updates + result.non_finite_updates)
        self._version = record.step
        return result

    async def rebuild(self, version: int) -> None:
        """Become a version that is in the log."""
        team = await self.ready()
        self._version, self._is_dismissed = version, True
        team.give_up(WorkerDied("The trainer was shut down."))
        await self.ready()

    async def _insist(self, ask: Callable[[TrainerGroup], Awaitable[Answer]]) -> Answer:
        while True:
            team = await self.ready()
            with suppress(WorkerDied):
                return await ask(team)

    async def _catch_up(self) -> None:
        """Nothing is published or counted."""
        run_store = self._run_store
        await self.team.report()
        async with run_store.trace_back(self._version) as lineage:
            if lineage.checkpoint is not None:
                await self.team.call("restore", lineage.checkpoint)
            elif not self._starts_at_zero:
                raise RunError("No whole checkpoint is left. A resume trains again from the first step.")
        for step in lineage.steps:
            record = run_store.steps.find(step)
            assert record is not None
            await self.team.step(record, [each.traces for each in run_store.ledger.episodes(record.episodes)])
        if lineage.steps:
            first, last = lineage.steps[0], lineage.steps[-1]
            run_store.journal.event(
                "replayed", f"The trainer has redone steps {first} to {last} from the log."
            )
