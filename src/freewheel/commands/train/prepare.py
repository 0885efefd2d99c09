"""Checks a run's inputs, starts its environments and gets its model, with the cheapest checks first."""

from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

from freewheel.commands.check.findings import Finding
from freewheel.commands.check.run import check_before_training
from freewheel.config.recipe import Recipe
from freewheel.config.sections.rollout import PlaySettings
from freewheel.config.stored import is_from_first_release, moved_paths
from freewheel.controller.curriculum import check_qualities
from freewheel.monitoring.progress import Progress
from freewheel.playing.placement import open_rollout_runtime
from freewheel.rollout.task_source import TaskSource, TaskSources
from freewheel.startup.best_metric import check_named_metric
from freewheel.startup.frozen_agents import serve_frozen_agents
from freewheel.startup.pinned_model import PinnedModel
from freewheel.startup.recipe_models import second_models_of
from freewheel.startup.run_context import RunContext
from freewheel.startup.score_conditions import ScoreConditions, are_in_format_1
from freewheel.startup.starting_model import ModelInfo, StartingModel, kept_start
from freewheel.store.checkpoints import keep_checkpoint
from freewheel.store.run_store import RunStore
from freewheel.teaching.teachers import Teachers
from freewheel.trainer.algorithm_inputs import AlgorithmInputs
from freewheel.workers.startup import open_workers

VERSIONS_NOTE = "earlier_versions"


async def prepare_run(
    recipe: Recipe, resumed: RunStore | None, progress: Progress, cleanup: AsyncExitStack
) -> tuple[RunContext, list[Finding]]:
    """Returns the run's context and the check's warnings, which are logged once the run has a folder."""
    task_sources = TaskSources(second_models_of(recipe))
    sources = [await task_sources.load(settings) for settings in recipe.source]
    check_qualities(recipe.curriculum, sources)
    evaluations = [await task_sources.load(settings) for settings in recipe.eval]
    loaded: list[TaskSource[PlaySettings]] = [*sources, *evaluations]
    resources = {role: played.resources() for source in sources for role, played in source.roles.items()}
    checkpoint = None
    stored_model = None
    if resumed:
        task_sources.add_earlier_versions(_earlier_versions(resumed, loaded))
        async with resumed.trace_back(resumed.steps.done) as lineage:
            checkpoint = lineage.checkpoint
        stored_model = kept_start(resumed.folder) if recipe.needs_starting_model else checkpoint
    else:
        check_named_metric(recipe, loaded)
    start = ModelInfo.read(stored_model, recipe) if stored_model else StartingModel(recipe, sources)
    algorithm_inputs = _algorithm_inputs(recipe, resumed, checkpoint)
    teachers = Teachers(recipe, sources)

    # The inputs are valid as far as can be told without running them. Only now does any process start.
    seed_offset = resumed.ledger.started if resumed else 0
    began_in_fp32 = resumed is not None and PinnedModel.read(resumed.folder, recipe).dtype == "float32"
    workers = open_workers(recipe, seed_offset=seed_offset, allows_cpu_bf16=not began_in_fp32)
    manager = await cleanup.enter_async_context(workers)
    if algorithm_inputs.reference:
        await manager.check_shared(algorithm_inputs.reference, "algorithm.reference", is_written=False)
    await task_sources.start(cleanup, manager.open_runtime, trial=recipe.check.enabled)
    rollout_runtime = await open_rollout_runtime(recipe, sources, manager.open_runtime, cleanup)
    await task_sources.models.load()
    cleanup.enter_context(progress)
    conditions = ScoreConditions(recipe, loaded)
    findings = []
    if not resumed or conditions.changed(resumed.database):
        with task_sources.models.repeating_replies():
            findings = await check_before_training(recipe, sources, evaluations, progress)

    model = start if isinstance(start, ModelInfo) else await start.prepare(manager, progress)
    model_lock = cleanup.enter_context(ExitStack())
    model_lock.enter_context(keep_checkpoint(model.folder))
    if rollout_runtime:
        await rollout_runtime.check_shared(model.folder, "model.name", is_written=False)
    runners = model.training_runners(recipe, sources)
    eval_runners = {
        evaluation.settings.name: model.runner(evaluation, evaluation.settings, peers=runners)
        for evaluation in evaluations
    }
    await serve_frozen_agents([*runners.values(), *eval_runners.values()], lambda: model.folder)
    await teachers.start(
        model.folder, model.renderer, runners, cleanup, manager.open_runtime, task_sources.models.report_loss
    )
    context = RunContext(
        recipe=recipe,
        manager=manager,
        model=model,
        starts_at_zero=model.folder != checkpoint,
        model_lock=model_lock,
        algorithm_inputs=algorithm_inputs,
        hosts=list(task_sources.hosts.values()),
        second_models=task_sources.models,
        teachers=teachers,
        runners=runners,
        eval_runners=eval_runners,
        resources=resources,
        conditions=conditions,
        rollout_runtime=rollout_runtime,
    )
    return context, findings


def _algorithm_inputs(recipe: Recipe, resumed: RunStore | None, checkpoint: Path | None) -> AlgorithmInputs:
    revision = PinnedModel.read(resumed.folder, recipe).reference_revision if resumed else ""
    if recipe.algorithm.reference == recipe.model.name:
        revision = revision or recipe.model.revision
    return AlgorithmInputs.gather(recipe.algorithm, is_resumed=checkpoint is not None, revision=revision)


def _earlier_versions(resumed: RunStore, task_sources: Sequence[TaskSource[PlaySettings]]) -> dict[str, str]:
    """Maps each reward's version now to the one that the run stored.

    A run then keeps its finished episodes and its scores if it was moved, or is from the first release.
    """
    folder = resumed.folder
    old_paths = {new: old for old, new in moved_paths(folder.path).items()}
    # A fork's recipe is always new, but the scores that it inherits may not be.
    has_old_parent = folder.fork.is_file() and are_in_format_1(resumed.database)
    is_first_release = has_old_parent or is_from_first_release(folder.recipe.read_text(encoding="utf-8"))
    versions = dict(resumed.database.note(VERSIONS_NOTE, {}))
    if not (is_first_release or old_paths):
        return versions
    for task_source in task_sources:
        if is_first_release:
            versions[task_source.own_version] = task_source.version_at(old_paths)
        else:
            before = task_source.version_before_move(old_paths)
            versions[task_source.own_version] = versions.get(before, before)
    resumed.database.set_note(VERSIONS_NOTE, versions)
    return versions
