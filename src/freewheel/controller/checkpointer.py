"""Writes checkpoints in the background, and removes the ones, and the episodes, that are no longer needed."""

import asyncio
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from freewheel.config.recipe import Recipe
from freewheel.monitoring.health.retention import Retention
from freewheel.runtime.memory import GarbageCollector
from freewheel.runtime.worker import WorkerDied
from freewheel.store.run_store import RunStore
from freewheel.workers.api import TrainerApi
from freewheel.workers.trainer_supervisor import TrainerSupervisor

FORMER_BESTS = "former_bests"


class Checkpointer:
    """Waits for a checkpoint that `save` has begun. There is one at a time."""

    def __init__(
        self,
        recipe: Recipe,
        trainer: TrainerSupervisor,
        run_store: RunStore,
        retention: Retention,
        being_evaluated: Callable[[], Collection[int]],
    ) -> None:
        self._recipe, self._trainer, self._run_store = recipe, trainer, run_store
        self._retention, self._being_evaluated = retention, being_evaluated
        self._checkpoints = run_store.checkpoints
        self._jobs: asyncio.Queue[tuple[int, Path, asyncio.Future[list[OSError | None]]]] = asyncio.Queue()
        self._sweeper = GarbageCollector()
        self.writing: int | None = None
        self._former_bests: list[int] = run_store.database.note(FORMER_BESTS, [])
        """Each was the best by a metric that a resume has since replaced."""
        if (best := self._checkpoints.best()) and best["metric"] != retention.ranking.metric:
            self._former_bests.append(best["step"])
            run_store.database.set_note(FORMER_BESTS, self._former_bests)

    async def run(self) -> None:
        while True:
            step, partial, written = await self._jobs.get()
            try:
                with suppress(WorkerDied):  # the restart is reported, and the checkpoint is then overdue
                    for error in filter(None, await written):
                        raise error
                    self._run_store.database.flush()
                    await asyncio.to_thread(self._checkpoints.commit, step, partial)
                    await self.tidy()
                    self._sweeper.sweep_if_due()
            except OSError as error:
                shutil.rmtree(partial, ignore_errors=True)
                self._run_store.folder.release_disk_space()
                raise OSError(
                    error.errno, error.strerror or str(error), self._checkpoints.path(step)
                ) from None
            await asyncio.to_thread(shutil.rmtree, partial, ignore_errors=True)
            self.writing = None
            self._jobs.task_done()

    async def save_if_due(self, step: int) -> None:
        every = self._recipe.checkpoint.every
        newest = max(self._checkpoints.steps(), default=-every) if self.writing is None else self.writing
        if newest // every < step // every or self._may_be_the_best(step):
            await self._begin(step)

    async def save(self, step: int) -> None:
        """Returns once the trainer's weights, which are those of `step`, are on the disk."""
        while not self._checkpoints.path(step).is_dir():
            await self._begin(step)
            await self._jobs.join()
        await self._jobs.join()

    async def settle(self) -> None:
        await self._jobs.join()

    async def tidy(self, *, is_over: bool = False) -> None:
        steps = self._checkpoints.steps()
        self.name_the_best()
        wanted = self._retention.wanted(steps, is_over=is_over) | {
            *self._being_evaluated(),
            *self._former_bests,
        }
        await asyncio.to_thread(self._checkpoints.keep_only, wanted, steps)
        may_be_replaying = not (is_over or self._trainer.is_ready)
        if steps and not may_be_replaying and (keep := self._recipe.store.keep_steps) is not None:
            # A replay may start from any of the recent checkpoints.
            through = min(steps[-1] - keep, self._retention.recent(steps)[0])
            self._run_store.journal.prune_spans(self._run_store.steps.time_of(through))
            self._run_store.steps.prune(through)

    def name_the_best(self) -> None:
        ranking = self._retention.ranking
        step = self._retention.best(self._checkpoints.steps())
        best = (
            None
            if step is None
            else {"step": step, "metric": ranking.metric, "value": ranking.scores[step].value}
        )
        self._checkpoints.set_best(best)

    def _may_be_the_best(self, step: int) -> bool:
        """By the time that its score is known, the trainer has moved on."""
        is_made_up_for = step in self._being_evaluated() and all(
            step % each.every for each in self._recipe.eval
        )
        return self._retention.is_scored(step) or is_made_up_for

    async def _begin(self, step: int) -> None:
        await self._jobs.join()
        group = await self._trainer.ready()
        if self.writing is None and not self._checkpoints.path(step).is_dir():
            partial, self.writing = self._checkpoints.begin(step), step
            self._jobs.put_nowait((step, partial, group.call(TrainerApi.save_checkpoint, partial)))
