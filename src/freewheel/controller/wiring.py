"""Builds the loops, and gives each the parts that it needs. Nothing runs here."""

import time
from collections.abc import Collection
from dataclasses import dataclass

from freewheel.controller.checkpointer import Checkpointer
from freewheel.controller.eval_loop import EvalLoop
from freewheel.controller.group_tasks import GroupTasks
from freewheel.controller.resuming import read_cursor
from freewheel.controller.rollout_loop import RolloutLoop
from freewheel.controller.step_runner import StepRunner
from freewheel.controller.train_loop import TrainLoop
from freewheel.engines.router import Router
from freewheel.monitoring.failures import FailureMonitor
from freewheel.monitoring.health_reporter import HealthReporter
from freewheel.monitoring.step_reporter import StepReporter
from freewheel.monitoring.usage import UsageCounter
from freewheel.playing.pool import RolloutWorkers
from freewheel.playing.turn_logs import TurnLogs
from freewheel.rollout.group_reward import has_group_reward
from freewheel.schedule.scheduler import RunShape, Scheduler
from freewheel.startup.run_context import RunContext
from freewheel.store.run_store import RunStore
from freewheel.teaching.scoring import TeacherScoring
from freewheel.weight_sync.snapshot_pool import SnapshotPool
from freewheel.workers.restarts import RestartPolicy
from freewheel.workers.supervised import SupervisedWorkers, Workers


@dataclass(frozen=True)
class RunParts:
    """Everything that each attempt builds for itself. No part refers back to this."""

    rollouts: RolloutLoop
    training: TrainLoop
    evaluation: EvalLoop
    workers: SupervisedWorkers
    checkpointer: Checkpointer
    failures: FailureMonitor
    health: HealthReporter
    reporter: StepReporter
    rollout_workers: RolloutWorkers | None


def wire(context: RunContext, started: Workers, run_store: RunStore, restarts: RestartPolicy) -> RunParts:
    """The loops meet only at the buffer, the weight version and the store."""
    recipe = context.recipe
    pool = SnapshotPool(run_store.folder.path / "weights")
    evaluation = EvalLoop(context, run_store, pool, restarts)
    workers = SupervisedWorkers(
        recipe, context.manager, started, run_store, restarts, pool, evaluation, context.starts_at_zero
    )
    skipped_tasks = run_store.ledger.skipped_tasks()
    failures = FailureMonitor(run_store.journal, len(recipe.source), recipe.tools.patience, skipped_tasks)
    rollout_workers = wire_rollout_workers(context, run_store, workers.router, restarts)
    rollouts = _rollout_loop(context, run_store, workers.router, failures, rollout_workers)
    teaching = _teacher_scoring(context, run_store, workers)
    rollouts.on_complete_group = teaching.start
    health = HealthReporter(recipe, run_store)
    checkpointer = Checkpointer(
        recipe, workers.trainer, run_store, health.retention, lambda: evaluation.steps
    )
    reporter = _step_reporter(context, run_store, workers.router)
    if rollout_workers:
        rollout_workers.on_spans = reporter.times.add
    step_runner = StepRunner(
        context, workers, run_store.steps, lambda: rollouts.is_playing or evaluation.is_busy
    )
    training = TrainLoop(
        run_store,
        rollouts,
        workers.colocation,
        teaching,
        step_runner,
        workers.publisher,
        checkpointer,
        health,
        reporter,
    )
    return RunParts(
        rollouts, training, evaluation, workers, checkpointer, failures, health, reporter, rollout_workers
    )


def wire_rollout_workers(
    context: RunContext, run_store: RunStore, router: Router, restarts: RestartPolicy
) -> RolloutWorkers | None:
    if context.rollout_runtime is None:
        return None
    return RolloutWorkers(
        context.recipe,
        context.model.folder,
        context.runners,
        context.second_models,
        context.rollout_runtime,
        run_store,
        router,
        restarts,
    )


def _rollout_loop(
    context: RunContext,
    run_store: RunStore,
    router: Router,
    failures: FailureMonitor,
    workers: RolloutWorkers | None,
) -> RolloutLoop:
    recipe = context.recipe
    database = run_store.database
    shape = RunShape(
        recipe.run.steps,
        recipe.groups_per_batch,
        recipe.rollout.group_size,
        recipe.algorithm.filter_groups,
        frozenset(name for name, runner in context.runners.items() if has_group_reward(runner.task_source)),
    )
    weights = {source.name: source.weight for source in recipe.source}
    scheduler = Scheduler(
        recipe.schedule, shape, weights, time.monotonic, run_store.steps.recorded, read_cursor(database)
    )
    tasks = GroupTasks(context.runners, database, recipe.run.seed, recipe.curriculum)
    changed = context.conditions.changed(database)
    run_store.turn_logs.take_over(run_store.folder.worker_turns)
    turn_logs = TurnLogs(run_store.turn_logs, run_store.journal)
    return RolloutLoop(
        scheduler,
        context.runners,
        tasks,
        router,
        database,
        run_store.journal,
        failures,
        changed,
        turn_logs,
        workers,
    )


def _teacher_scoring(context: RunContext, run_store: RunStore, workers: SupervisedWorkers) -> TeacherScoring:
    teachers = context.teachers
    return TeacherScoring(
        teachers.by_source(workers.trainer),
        teachers.hints,
        teachers.hint_writer,
        run_store.ledger,
        run_store.journal,
        context.recipe.tools.patience,
    )


def _step_reporter(context: RunContext, run_store: RunStore, router: Router) -> StepReporter:
    tools: dict[str, Collection[str]] = {}
    for runner in context.runners.values():
        tools |= {role: played.host.tool_names for role, played in runner.task_source.roles.items()}
    usage = UsageCounter(tools, context.resources, run_store.folder.usage, run_store.journal)
    return StepReporter(
        context.recipe,
        run_store,
        router,
        usage,
        context.second_models.metrics,
        context.conditions.marking_step,
        context.model.context,
    )
