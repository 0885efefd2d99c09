"""Writes the train loop's checkpoints in the background, and removes what is no longer needed."""

import asyncio
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from freewheel.config.recipe import Recipe
from freewheel.monitoring.health.retention import Retention
from freewheel.runtime.memory import GarbageCollector
from freewheel.runtime.worker import WorkerDied
from freewheel.startup.task_state import save_task_state
from freewheel.store.run_store import RunStore
from freewheel.workers.api import TrainerApi
from freewheel.workers.trainer_supervisor import TrainerSupervisor

FORMER_BESTS = "former_bests"


class _Write(NamedTuple):
    """A checkpoint that the ranks are writing into a partial folder."""

    step: int
    partial: Path
    errors: asyncio.Future[list[OSError | None]]
    """From each rank, what kept it from writing."""


class Checkpointer:
    """Lets training go on while a checkpoint is written. There is one write at a time."""

    def __init__(
        self,
        recipe: Recipe,
        trainer: TrainerSupervisor,
        run_store: RunStore,
        retention: Retention,
        being_evaluated: Callable[[], Collection[int]],
    ) -> None:
        self.writing: int | None = None
        """The step whose checkpoint is being written."""
        self._recipe = recipe
        self._trainer = trainer
        self._run_store = run_store
        self._retention = retention
        self._being_evaluated = being_evaluated
        self._checkpoints = run_store.checkpoints
        self._writes: asyncio.Queue[_Write] = asyncio.Queue()
        self._garbage_collector = GarbageCollector()
        self._former_bests: list[int] = run_store.database.note(FORMER_BESTS, [])
        """Each was the best by a metric that a resume has since replaced."""
        best = self._checkpoints.best()
        if best and best["metric"] != retention.ranking.metric:
            self._former_bests.append(best["step"])
            run_store.database.set_note(FORMER_BESTS, self._former_bests)

    async def run(self) -> None:
        """Blocks until a write has begun, and then until the ranks finish it. It ends only by raising."""
        while True:
            write = await self._writes.get()
            try:
                with suppress(WorkerDied):  # the restart is reported, and the checkpoint is then overdue
                    await self._commit(write)
            except OSError as error:
                shutil.rmtree(write.partial, ignore_errors=True)
                self._run_store.folder.release_disk_space()
                path = self._checkpoints.path(write.step)
                raise OSError(error.errno, error.strerror or str(error), path) from None
            await asyncio.to_thread(shutil.rmtree, write.partial, ignore_errors=True)
            self.writing = None
            self._writes.task_done()

    async def save_if_due(self, step: int) -> None:
        """Returns once the write has begun."""
        every = self._recipe.checkpoint.every
        newest = max(self._checkpoints.steps(), default=-every) if self.writing is None else self.writing
        if newest // every < step // every or self._may_be_the_best(step):
            await self._begin(step)

    async def save(self, step: int) -> None:
        """Returns once the trainer's weights, which are those of `step`, are on the disk."""
        while not self._checkpoints.path(step).is_dir():
            await self._begin(step)
            await self.wait_until_written()
        await self.wait_until_written()

    async def save_unless_replaying(self, step: int) -> None:
        """A stop doesn't wait for a trainer that is being rebuilt, since a resume can replay the log too."""
        if self._trainer.is_ready:
            await self.save(step)

    async def wait_until_written(self) -> None:
        await self._writes.join()

    async def apply_retention(self, *, is_over: bool = False) -> None:
        """Remove the checkpoints, episodes and spans that the recipe doesn't keep."""
        steps = self._checkpoints.steps()
        self.record_best()
        wanted = self._retention.wanted(steps, is_over=is_over)
        protected = {*self._being_evaluated(), *self._former_bests}
        await asyncio.to_thread(self._checkpoints.keep_only, wanted | protected, steps)
        may_be_replaying = not (is_over or self._trainer.is_ready)
        keep_steps = self._recipe.store.keep_steps
        if steps and not may_be_replaying and keep_steps is not None:
            # A replay may start from any of the recent checkpoints.
            through = min(steps[-1] - keep_steps, self._retention.recent(steps)[0])
            self._run_store.journal.prune_spans(self._run_store.steps.time_of(through))
            self._run_store.steps.prune(through)
            self._run_store.ledger.remove_unused_files(self._run_store.folder.path)

    def record_best(self) -> None:
        ranking = self._retention.ranking
        step = self._retention.best(self._checkpoints.steps())
        best = None
        if step is not None:
            best = {"step": step, "metric": ranking.metric, "value": ranking.scores[step].value}
        self._checkpoints.set_best(best)

    def _may_be_the_best(self, step: int) -> bool:
        """By the time that its score is known, the trainer has moved on."""
        is_off_schedule = all(step % settings.every for settings in self._recipe.eval)
        is_late_evaluation = is_off_schedule and step in self._being_evaluated()
        return self._retention.is_scored(step) or is_late_evaluation

    async def _begin(self, step: int) -> None:
        await self.wait_until_written()
        group = await self._trainer.ready()
        if self.writing is None and not self._checkpoints.path(step).is_dir():
            partial = self._checkpoints.begin(step)
            save_task_state(self._run_store, partial)
            self.writing = step
            self._writes.put_nowait(_Write(step, partial, group.call(TrainerApi.save_checkpoint, partial)))

    async def _commit(self, write: _Write) -> None:
        for error in await write.errors:
            if error:
                raise error
        self._run_store.database.flush()
        await asyncio.to_thread(self._checkpoints.commit, write.step, write.partial)
        await self.apply_retention()
        self._garbage_collector.sweep_if_due()
