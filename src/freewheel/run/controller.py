"""One training run, from checking its inputs to writing its summary."""

import asyncio
import sqlite3
import time
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from freewheel.check.findings import Finding
from freewheel.engines.remote import WorkerEngine
from freewheel.engines.router import Router
from freewheel.errors import InputError, RunError
from freewheel.recipe.loading import dump_recipe
from freewheel.recipe.recipe import Recipe
from freewheel.rollout.player import Player
from freewheel.rollout.stage import Stages
from freewheel.run.checking import check_before_training
from freewheel.run.crew import Crew, describe_workers, hire
from freewheel.run.eval_loop import EvalLoop
from freewheel.run.failure_watch import FailureWatch
from freewheel.run.interrupts import run_interruptibly
from freewheel.run.lender import Lender
from freewheel.run.progress import Progress
from freewheel.run.publisher import Publisher
from freewheel.run.rollout_loop import RolloutLoop
from freewheel.run.starting_model import Model, StartingModel
from freewheel.run.time_accounts import TimeAccounts
from freewheel.run.together import together
from freewheel.run.train_loop import TrainLoop
from freewheel.run.usage import Usage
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
    folder, resolved = RunFolder(Path(recipe.run.dir)), dump_recipe(recipe)
    folder.check_unused()
    async with AsyncExitStack() as cleanup:
        stages = Stages()
        sources = [await stages.load(settings) for settings in recipe.source]
        evaluations = [await stages.load(settings) for settings in recipe.eval]
        resources = {stage.settings.name: stage.resources() for stage in sources}
        starting_model = StartingModel(recipe, sources)
        # The inputs are sound as far as can be told without running them. Only now does any process start.
        await stages.start(cleanup, trial=recipe.check.enabled)
        progress = cleanup.enter_context(Progress(recipe.run.steps))
        crew = await cleanup.enter_async_context(hire(recipe))
        findings = await check_before_training(recipe, sources, evaluations, progress)
        model = await starting_model.prepare(crew, progress)
        players = {stage.settings.name: model.player(stage, recipe.rollout.temperature) for stage in sources}
        examiners = {
            stage.settings.name: model.player(stage, stage.settings.temperature) for stage in evaluations
        }
        longest = max(player.token_limit for player in players.values())
        trainer = await crew.trainer(
            model.folder, recipe.trainer, recipe.algorithm, longest if recipe.lends else 0
        )
        engines = await crew.engines(model.folder, longest)
        # A model that the workers refuse must not use up the run folder.
        await together(*(worker.report() for worker in (trainer, *engines)))
        folder.create(resolved)
        progress.say(f"Run folder: {folder.path}")
        run = Run(
            recipe,
            folder,
            progress,
            Cast(crew, model, players, examiners, trainer, engines, resources, findings),
        )
        summary = await run.complete()
        progress.on_summary(summary)
        return summary


@dataclass(frozen=True)
class Cast:
    """All that is made ready before a run has a folder."""

    crew: Crew
    model: Model
    players: dict[str, Player]
    examiners: dict[str, Player]
    trainer: Worker
    engines: list[Worker]
    resources: dict[str, list[str]]
    findings: list[Finding]


class Run:
    """Wires the three loops together. They meet only at the buffer, the weight version and the store."""

    def __init__(self, recipe: Recipe, folder: RunFolder, progress: Progress, cast: Cast) -> None:
        self._recipe, self._folder, self._cast = recipe, folder, cast
        self._journal = journal = Journal(folder, progress)
        self._store = EpisodeWriter(folder.episodes)
        self._accounts = TimeAccounts(recipe, journal)
        cast.crew.on_spans = self._accounts.add
        self._router = Router([WorkerEngine(worker) for worker in cast.engines])
        self._failures = FailureWatch(journal, len(recipe.source), recipe.tools.patience)
        tools = {name: list(player.stage.host.tools) for name, player in cast.players.items()}
        self._usage = Usage(tools, cast.resources, journal)
        for finding in cast.findings:
            journal.event("check", str(finding))
        shape = Shape(
            recipe.run.steps,
            recipe.groups_per_batch,
            recipe.rollout.group_size,
            recipe.algorithm.filter_groups,
        )
        weights = {source.name: source.weight for source in recipe.source}
        scheduler = Scheduler(recipe.schedule, shape, weights, time.monotonic)
        self._rollouts = RolloutLoop(
            scheduler, cast.players, self._router, self._store, journal, self._failures, recipe.run.seed
        )

    async def complete(self) -> dict[str, Any]:
        cast = self._cast
        try:
            with closing(SnapshotPool()) as pool:
                evaluation = EvalLoop(
                    self._recipe, cast.crew, cast.model, cast.examiners, pool, self._store, self._journal
                )
                publisher = Publisher(cast.trainer, self._router, evaluation, pool, self._recipe.engine)
                await together(self._train(publisher), evaluation.run())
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

    async def _train(self, publisher: Publisher) -> None:
        cast = self._cast
        workers = [cast.trainer, *cast.engines]
        self._journal.event("workers", describe_workers(workers))
        training = TrainLoop(
            recipe=self._recipe,
            trainer=cast.trainer,
            placement=await cast.crew.placement(),
            router=self._router,
            rollouts=self._rollouts,
            publisher=publisher,
            lender=Lender(
                cast.trainer, self._router, enabled=self._recipe.lends, is_only_engine=not cast.engines
            ),
            accounts=self._accounts,
            folder=self._folder,
            store=self._store,
            journal=self._journal,
            usage=self._usage,
        )
        await together(training.run(), beside=[self._rollouts.run(), *map(_raise_on_death, workers)])
        await together(*(worker.report() for worker in workers))
        await cast.crew.dismiss(*workers)

    def _summarise(self, status: str, error: str | None = None) -> dict[str, Any]:
        summary = {
            "format": FORMAT,
            "status": status,
            "dir": str(self._folder.path),
            "steps": self._journal.step,
            "seconds": self._journal.seconds,
            "episodes": {"started": self._rollouts.started} | self._store.close(),
            "skipped_tasks": len(self._failures.skipped_tasks),
            **self._accounts.summary(),
            "metrics": self._journal.latest,
        }
        if error is not None:
            summary["error"] = error
        self._folder.write_json(self._folder.usage, self._usage.counts())
        self._folder.write_json(self._folder.summary, summary)
        self._journal.event(status, error or f"The run {status} after {self._journal.step} steps.")
        return summary


async def _raise_on_death(worker: Worker) -> None:
    raise await asyncio.shield(worker.death)
