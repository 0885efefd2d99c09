"""The trainer as the loops see it: one that can't die, since it is rebuilt from the redo log."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from freewheel.errors import RunError
from freewheel.records import Episode, Snapshot, StepRecord, StepResult, TeacherScores, Trace, WeightChecksums
from freewheel.runtime.service import Result
from freewheel.runtime.worker import WorkerDied
from freewheel.store.run_store import RunStore
from freewheel.workers.api import TrainerApi
from freewheel.workers.restarts import PlannedRestart, RestartPolicy
from freewheel.workers.specs import TeacherSpec
from freewheel.workers.trainer_group import TrainerGroup


class TrainerSupervisor:
    """Replaces the ranks when one dies, replays the log on them, and repeats the call that was cut off."""

    def __init__(
        self,
        group: TrainerGroup,
        replace_group: Callable[[TrainerGroup], Awaitable[TrainerGroup]],
        run_store: RunStore,
        restarts: RestartPolicy,
        *,
        starts_at_zero: bool,
    ) -> None:
        """`starts_at_zero` says that a new group has the weights that the run started from."""
        self.group = group
        self._replace_group = replace_group
        self._run_store = run_store
        self._restarts = restarts
        self._starts_at_zero = starts_at_zero
        self._version = run_store.steps.done
        self._has_caught_up = False
        self._became_ready = asyncio.Event()

    async def run(self) -> None:
        """Waits for a rank to die. It ends only by raising."""
        await self._restarts.supervise("trainer", self._serve_until_death, self._restart)

    @property
    def is_ready(self) -> bool:
        return self._has_caught_up and not self.group.is_dead

    async def ready(self) -> TrainerGroup:
        """A live group that holds the current version."""
        while not self.is_ready:
            self._became_ready.clear()
            await self._became_ready.wait()
        return self.group

    async def logprobs(self, trace: Trace, temperature: float) -> list[float]:
        by_rank = await self._retry(lambda group: group.call(TrainerApi.logprobs, trace, temperature))
        return by_rank[0]

    async def score_as_teacher(self, traces: Sequence[Trace], spec: TeacherSpec) -> list[TeacherScores]:
        by_rank = await self._retry(lambda group: group.call(TrainerApi.score_as_teacher, traces, spec))
        return by_rank[0]

    async def notices(self) -> dict[str, str]:
        by_rank = await self._retry(lambda group: group.call(TrainerApi.notices))
        return by_rank[0]

    async def write_snapshot(self, snapshot: Snapshot) -> WeightChecksums:
        async def write(group: TrainerGroup) -> WeightChecksums:
            # Sent together, so that no step or replay can change the weights between the two.
            writing = group.call(TrainerApi.write_snapshot, snapshot)
            errors, checksums = await asyncio.gather(writing, group.checksums())
            for error in errors:
                if error:
                    raise error
            return checksums

        return await self._retry(write)

    async def checksums(self) -> WeightChecksums:
        return await self._retry(TrainerGroup.checksums)

    async def step(self, record: StepRecord, episodes: Sequence[Episode]) -> StepResult:
        result = await self._retry(lambda group: group.step_on(record, episodes, self._run_store.folder.path))
        if not result.weights_are_finite:
            # An update can't be undone, so the log is made to say that it never happened.
            self._run_store.steps.record(replace(record, updates=[], probe=None))
            await self.rebuild(record.step)
            return StepResult(non_finite_updates=result.applied_updates + result.non_finite_updates)
        self._version = record.step
        return result

    async def rebuild(self, version: int) -> None:
        """Become a version that is in the log."""
        group = await self.ready()
        self._version = version
        group.fail(PlannedRestart("The trainer was shut down."))
        await self.ready()

    async def _retry(self, call: Callable[[TrainerGroup], Awaitable[Result]]) -> Result:
        while True:
            group = await self.ready()
            with suppress(WorkerDied):
                return await call(group)

    async def _serve_until_death(self) -> None:
        with suppress(WorkerDied):  # the group's death names the rank that was lost first
            await self._catch_up()
            self._has_caught_up = True
            self._became_ready.set()
        raise await asyncio.shield(self.group.death)

    async def _restart(self) -> None:
        self._has_caught_up = False
        self.group = await self._replace_group(self.group)
        self._restarts.report_started(self.group.ranks)

    async def _catch_up(self) -> None:
        """Restore a checkpoint, and redo the steps after it. Nothing is published or counted."""
        run_store = self._run_store
        await self.group.ping()
        async with run_store.trace_back(self._version) as lineage:
            if lineage.checkpoint is not None:
                await self.group.call(TrainerApi.restore, lineage.checkpoint)
            elif not self._starts_at_zero:
                raise RunError("No whole checkpoint is left. A resume trains again from the first step.")
        for step in lineage.steps:
            record = run_store.steps.find(step)
            assert record is not None
            episodes = run_store.ledger.episodes(record.episodes)
            await self.group.step_on(record, episodes, run_store.folder.path)
        if lineage.steps:
            message = f"The trainer has redone steps {lineage.steps[0]} to {lineage.steps[-1]} from the log."
            run_store.journal.event("replayed", message)
