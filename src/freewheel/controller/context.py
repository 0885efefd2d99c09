"""All that is made ready before a run touches its folder."""

from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass

from freewheel.commands.check.findings import Finding
from freewheel.commands.check.run import check_before_training
from freewheel.config.recipe import Recipe
from freewheel.config.sections.rollout import PlaySettings
from freewheel.config.stored import is_from_first_release, moved_paths
from freewheel.envs.runtime.host import EnvHost
from freewheel.monitoring.progress import Progress
from freewheel.rollout.runner import RolloutRunner
from freewheel.rollout.task_source import TaskSource, TaskSources
from freewheel.runtime.worker import Client, Worker, WorkerDied
from freewheel.startup.best_metric import check_named_metric
from freewheel.startup.pinned_model import PinnedModel
from freewheel.startup.score_conditions import ScoreConditions
from freewheel.startup.starting_model import ModelInfo, StartingModel, kept_start
from freewheel.store.checkpoints import keep_checkpoint
from freewheel.store.run_store import RunStore
from freewheel.trainer.algorithm_inputs import AlgorithmInputs
from freewheel.workers.api import EngineApi, ServerEngineApi
from freewheel.workers.manager import WorkerManager
from freewheel.workers.startup import open_workers
from freewheel.workers.trainer_group import TrainerGroup

VERSIONS = "earlier_versions"


@dataclass(frozen=True)
class Workers:
    trainer: TrainerGroup
    engines: list[Client[EngineApi]]
    colocated_servers: list[Client[ServerEngineApi]]

    @property
    def workers(self) -> list[Worker]:
        return [*self.trainer.ranks, *self.engines, *self.colocated_servers]


@dataclass(frozen=True)
class RunContext:
    recipe: Recipe
    manager: WorkerManager
    model: ModelInfo
    is_start: bool
    """Whether the model's weights are those that the run started from, and not a checkpoint's."""
    holds: ExitStack
    """Keeps retention off the model's folder, for as long as a worker may have to start from it."""
    algorithm_inputs: AlgorithmInputs
    hosts: list[EnvHost]
    runners: dict[str, RolloutRunner]
    examiners: dict[str, RolloutRunner]
    resources: dict[str, list[str]]
    conditions: ScoreConditions
    findings: list[Finding]

    @property
    def longest(self) -> int:
        return max(runner.token_limit for runner in self.runners.values())

    async def hire(self) -> Workers:
        recipe, manager, folder, placement = (
            self.recipe,
            self.manager,
            self.model.folder,
            await self.manager.placement(),
        )
        lent_for = self.longest if recipe.lends and not placement.colocated_servers else 0
        trainer = await manager.start_trainer(
            folder, recipe.trainer, recipe.algorithm, self.algorithm_inputs, lent_for
        )
        engines = await manager.start_engines(folder, self.longest)
        if placement.colocated_servers:
            with suppress(WorkerDied):  # a server sizes its cache by the memory that is free as it starts
                await trainer.ping()
        return Workers(trainer, engines, await manager.start_colocated_servers(folder, self.longest))


async def assemble(
    recipe: Recipe, run_store: RunStore | None, progress: Progress, cleanup: AsyncExitStack
) -> RunContext:
    """`run_store` are those of the run that is resumed."""
    task_sources = TaskSources()
    sources = [await task_sources.load(settings) for settings in recipe.source]
    evaluations = [await task_sources.load(settings) for settings in recipe.eval]
    resources = {task_source.settings.name: task_source.resources() for task_source in sources}
    if not run_store:
        check_named_metric(recipe, [*sources, *evaluations])
    checkpoint = origin = None
    if run_store:
        task_sources.earlier_versions |= _earlier_versions(run_store, [*sources, *evaluations])
        async with run_store.trace_back(run_store.steps.done) as lineage:
            checkpoint = lineage.checkpoint
        origin = kept_start(run_store.folder) if recipe.needs_starting_model else checkpoint
    start = ModelInfo.read(origin, recipe) if origin else StartingModel(recipe, sources)
    revision = PinnedModel.read(run_store.folder, recipe).reference_revision if run_store else ""
    if recipe.algorithm.reference == recipe.model.name:
        revision = revision or recipe.model.revision
    algorithm_inputs = AlgorithmInputs.gather(
        recipe.algorithm, is_resumed=checkpoint is not None, revision=revision
    )
    # The inputs are sound as far as can be told without running them. Only now does any process start.
    seed_offset = run_store.ledger.started if run_store else 0
    manager = await cleanup.enter_async_context(open_workers(recipe, seed_offset=seed_offset))
    if algorithm_inputs.reference:
        await manager.check_shared(algorithm_inputs.reference, "algorithm.reference", is_written=False)
    await task_sources.start(cleanup, manager.open_runtime, trial=recipe.check.enabled)
    cleanup.enter_context(progress)
    conditions = ScoreConditions(recipe, [*sources, *evaluations])
    findings = []
    if not run_store or conditions.changed(run_store.database):
        findings = await check_before_training(recipe, sources, evaluations, progress)
    model = start if isinstance(start, ModelInfo) else await start.prepare(manager, progress)
    holds = cleanup.enter_context(ExitStack())
    holds.enter_context(keep_checkpoint(model.folder))
    options = (recipe.rollout, recipe.health.audit_share, recipe.trainer.routing_replay)
    runners = {each.settings.name: model.runner(each, *options) for each in sources}
    examiners = {each.settings.name: model.runner(each, each.settings) for each in evaluations}
    for runner in (*runners.values(), *examiners.values()):
        runner.peers = runners
    return RunContext(
        recipe=recipe,
        manager=manager,
        model=model,
        is_start=model.folder != checkpoint,
        holds=holds,
        algorithm_inputs=algorithm_inputs,
        hosts=[*task_sources.hosts.values()],
        runners=runners,
        examiners=examiners,
        resources=resources,
        conditions=conditions,
        findings=findings,
    )


def _earlier_versions(run_store: RunStore, task_sources: list[TaskSource[PlaySettings]]) -> dict[str, str]:
    """So that a run from the first release keeps its finished episodes and its scores, also when moved."""
    versions = dict(run_store.database.note(VERSIONS, {}))
    if is_from_first_release(run_store.folder.recipe.read_text(encoding="utf-8")):
        old_paths = {new: old for old, new in moved_paths(run_store.folder.path).items()}
        versions = {
            task_source.own_version: task_source.version_at(old_paths) for task_source in task_sources
        }
        run_store.database.set_note(VERSIONS, versions)
    return versions
