"""The trainer's part of a step: its record goes into the redo log, and then to the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from freewheel.controller.step_plan import plan_step
from freewheel.monitoring.mismatch_probe import MismatchProbe
from freewheel.records import Episode, StepRecord, StepResult
from freewheel.startup.run_context import RunContext
from freewheel.store.steps import StepLog
from freewheel.workers.supervised import SupervisedWorkers


class StepRunner:
    """Runs one step on the trainer.

    It also sets the thread count, stops colocated engines and measures the mismatch, so that the train loop
    needn't.
    """

    def __init__(
        self, context: RunContext, workers: SupervisedWorkers, log: StepLog, is_generating: Callable[[], bool]
    ) -> None:
        """`is_generating` says whether any episode is running, for training or for evaluation."""
        self._recipe = context.recipe
        self._run = Path(str(context.recipe.run.dir))
        self._runners = context.runners
        self._placement = context.manager.known_placement
        self._workers = workers
        self._log = log
        self._is_generating = is_generating

    def record(
        self, step: int, episodes: Sequence[Episode], lr_factor: float, restores: int | None
    ) -> StepRecord:
        """Plan a step, and log it before it runs, so that a new trainer can redo it."""
        record = plan_step(self._recipe, step, episodes, self._threads(), lr_factor)
        record = replace(record, restores=restores)
        self._log.record(record)
        return record

    async def run(self, record: StepRecord, episodes: Sequence[Episode]) -> StepResult:
        workers = self._workers
        if record.restores is not None:
            await workers.trainer.rebuild(record.step)
            return StepResult()
        probe = MismatchProbe(record, episodes, self._runners, workers.router, workers.trainer, self._run)
        try:
            if probe.goes_first or workers.colocation.is_only_engine:
                await probe.task
            await workers.colocation.stop_generating()
            result = await workers.trainer.step(record, episodes)
            metrics = result.metrics | await probe.metrics(result)
        finally:
            probe.task.cancel()
        if workers.publisher.has_stale_kv_cache:
            # The gap is then no numerical disagreement, so it goes under another name.
            metrics = {name.replace("mismatch", "cache_drift"): value for name, value in metrics.items()}
        return replace(result, metrics=metrics)

    def _threads(self) -> int:
        """Every core if no other worker needs one, as in `sync` mode and on a run's last step."""
        return self._placement.trainer.threads if self._is_generating() else self._placement.threads_alone
