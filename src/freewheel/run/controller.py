"""One training run, from checking its inputs to writing its summary."""

import asyncio
import sqlite3
import time
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Any

from freewheel.engines.remote import WorkerEngine
from freewheel.engines.router import Router
from freewheel.errors import InputError, RunError
from freewheel.recipe.loading import dump_recipe
from freewheel.recipe.recipe import Recipe
from freewheel.recipe.rollout import EvalSettings, SourceSettings
from freewheel.rollout.player import Player
from freewheel.rollout.stage import Stage, Stages
from freewheel.run.crew import Crew, describe_workers, hire
from freewheel.run.eval_loop import EvalLoop
from freewheel.run.interrupts import run_interruptibly
from freewheel.run.lender import Lender
from freewheel.run.progress import Progress
from freewheel.run.publisher import Publisher
from freewheel.run.rollout_loop import RolloutLoop
from freewheel.run.starting_model import Model, StartingModel
from freewheel.run.time_accounts import TimeAccounts
from freewheel.run.together import together
from freewheel.run.train_loop import TrainLoop
from freewheel.runtime.worker import Worker
from freewheel.schedule.scheduler import Scheduler, Shape
from freewheel.store.episodes import EpisodeWriter
from freewheel.store.folder import FORMAT, RunFolder
from freewheel.store.journal import Journal
from freewheel.weights.pool import SnapshotPool


def run_training(recipe: Recipe) -> dict[str, Any]:
    return run_interruptibly(_check_and_train(recipe))


async def _check_and_train(recipe: Recipe) -> dict[str, Any]:
    assert recipe.run.dir is not None
    folder = RunFolder(Path(recipe.run.dir))
    folder.check_unused()
    async with AsyncExitStack() as cleanup:
        stages = Stages(cleanup, trial=recipe.check.enabled)
        sources = [await stages.open(settings) for settings in recipe.source]
        evaluations = [await stages.open(settings) for settings in recipe.eval]
        starting_model = StartingModel(recipe, sources)
        # The inputs are sound as far as can be told without torch. Only now does any process start.
        progress = cleanup.enter_context(Progress(recipe.run.steps))
        crew = await cleanup.enter_async_context(hire(recipe))
        model = await starting_model.prepare(crew, progress)
        await crew.placement()
        folder.create(dump_recipe(recipe))
        progress.say(f"Run folder: {folder.path}")
        summary = await Run(recipe, folder, progress).complete(crew, model, sources, evaluations)
        progress.on_summary(summary)
        return summary


class Run:
    """Wires the three loops together. They meet only at the buffer, the weight version and the store."""

    def __init__(self, recipe: Recipe, folder: RunFolder, progress: Progress) -> None:
        self._recipe, self._folder = recipe, folder
        self._journal = Journal(folder, progress)
        self._store = EpisodeWriter(folder.episodes)
        self._accounts = TimeAccounts(recipe, self._journal)
        self._rollouts: RolloutLoop | None = None

    async def complete(
        self,
        crew: Crew,
        model: Model,
        sources: list[Stage[SourceSettings]],
        evaluations: list[Stage[EvalSettings]],
    ) -> dict[str, Any]:
        try:
            with closing(SnapshotPool()) as pool:
                await self._loop(crew, model, sources, evaluations, pool)
        except asyncio.CancelledError:
            self._summarise("stopped")
            raise
        except (OSError, sqlite3.Error) as error:
            self._summarise("failed", str(error))
            raise RunError(f"The run can't go on: {error}.") from error
        except Exception as error:
            self._summarise("failed", str(error) if isinstance(error, InputError | RunError) else repr(error))
            raise
        return self._summarise("finished")

    async def _loop(
        self,
        crew: Crew,
        model: Model,
        sources: list[Stage[SourceSettings]],
        evaluations: list[Stage[EvalSettings]],
        pool: SnapshotPool,
    ) -> None:
        recipe, store, journal = self._recipe, self._store, self._journal
        players = {
            stage.settings.name: Player(stage, model.renderer, model.context, recipe.rollout.temperature)
            for stage in sources
        }
        examiners = {
            stage.settings.name: Player(stage, model.renderer, model.context, stage.settings.temperature)
            for stage in evaluations
        }
        longest = max(player.token_limit for player in players.values())
        crew.on_spans = self._accounts.add
        trainer = await crew.trainer(
            model.folder, recipe.trainer, recipe.algorithm, longest if recipe.lends else 0
        )
        engines = await crew.engines(model.folder, longest)
        journal.event("workers", describe_workers([trainer, *engines]))
        router = Router([WorkerEngine(worker) for worker in engines])

        shape = Shape(
            recipe.run.steps,
            recipe.groups_per_batch,
            recipe.rollout.group_size,
            recipe.algorithm.filter_groups,
        )
        weights = {source.name: source.weight for source in recipe.source}
        scheduler = Scheduler(recipe.schedule, shape, weights, time.monotonic)
        self._rollouts = rollouts = RolloutLoop(
            scheduler,
            players,
            router,
            store,
            journal,
            seed=recipe.run.seed,
            failure_limit=max(128, 8 * recipe.trainer.batch_size),
        )
        evaluation = EvalLoop(recipe, crew, model, examiners, pool, store, journal)
        training = TrainLoop(
            recipe=recipe,
            trainer=trainer,
            threads=(await crew.placement()).trainer.threads,
            router=router,
            rollouts=rollouts,
            publisher=Publisher(trainer, router, evaluation, pool, recipe.engine),
            lender=Lender(trainer, router, enabled=recipe.lends, is_only_engine=not engines),
            accounts=self._accounts,
            folder=self._folder,
            store=store,
            journal=journal,
            tools=list(dict.fromkeys(name for stage in sources for name in stage.host.tools)),
        )

        async def train() -> None:
            await together(
                training.run(), beside=[rollouts.run(), *map(_raise_on_death, [trainer, *engines])]
            )
            await together(*(worker.report() for worker in (trainer, *engines)))
            await crew.dismiss(trainer, *engines)

        await together(train(), evaluation.run())

    def _summarise(self, status: str, error: str | None = None) -> dict[str, Any]:
        rollouts = self._rollouts
        summary = {
            "format": FORMAT,
            "status": status,
            "dir": str(self._folder.path),
            "steps": self._journal.step,
            "seconds": self._journal.seconds,
            "episodes": {"started": rollouts.started if rollouts else 0} | self._store.close(),
            "skipped_tasks": len(rollouts.skipped_tasks) if rollouts else 0,
            **self._accounts.summary(),
            "metrics": self._journal.latest,
        }
        if error is not None:
            summary["error"] = error
        self._folder.write_summary(summary)
        self._journal.event(status, error or f"The run {status} after {self._journal.step} steps.")
        return summary


async def _raise_on_death(worker: Worker) -> None:
    raise await asyncio.shield(worker.death)
