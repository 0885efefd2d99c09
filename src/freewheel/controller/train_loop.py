"""The train loop: batch, record, step, publish, commit."""

import time
from dataclasses import dataclass, field, replace

from freewheel.config.recipe import Recipe
from freewheel.controller.checkpointer import Checkpointer
from freewheel.controller.eval_loop import EvalLoop
from freewheel.controller.rollout_loop import RolloutLoop
from freewheel.controller.step_plan import plan_step
from freewheel.engines.router import Router, TokenCounts
from freewheel.monitoring.batch_metrics import batch_metrics
from freewheel.monitoring.health.history import CURRICULUM
from freewheel.monitoring.health.monitor import ROLLED_BACK
from freewheel.monitoring.health_reporter import HealthReporter
from freewheel.monitoring.mismatch_probe import MismatchProbe
from freewheel.monitoring.reward_signal import WARN_AFTER_STEPS, RewardSignalMonitor
from freewheel.monitoring.step_times import StepTimes
from freewheel.monitoring.usage import REPORT_EVERY_STEPS, UsageCounter
from freewheel.records import Episode, StepRecord, StepResult
from freewheel.rewards.solved import SolvedRule, SolvedUnclear, parts_of
from freewheel.schedule.rollout_batch import RolloutBatch
from freewheel.schedule.scheduler import Batch
from freewheel.startup.score_conditions import ScoreConditions
from freewheel.store.run_store import RunStore
from freewheel.store.tasks import TaskRecords
from freewheel.weight_sync.publisher import WeightPublisher
from freewheel.workers.colocation import Colocation
from freewheel.workers.placement import Placement
from freewheel.workers.trainer_supervisor import TrainerSupervisor


@dataclass
class TrainLoop:
    """Waits for a batch, which the rollout loop wakes it for, and for the trainer. Never for evaluation."""

    recipe: Recipe
    trainer: TrainerSupervisor
    placement: Placement
    router: Router
    rollouts: RolloutLoop
    publisher: WeightPublisher
    evaluation: EvalLoop
    colocation: Colocation
    checkpointer: Checkpointer
    health: HealthReporter
    accounts: StepTimes
    run_store: RunStore
    usage: UsageCounter
    conditions: ScoreConditions
    waiting_for: str = "the workers to start"
    _counted: TokenCounts = field(default_factory=TokenCounts)
    _last_row_at: float = 0.0
    _solved_rules: dict[str, SolvedRule] = field(default_factory=dict)
    _asked: set[str] = field(default_factory=set)

    async def run(self) -> None:
        """The weights of the last step that is done must have been published."""
        log, last = self.run_store.steps, self.recipe.run.steps
        watch, pending = RewardSignalMonitor(self.recipe, self.run_store), log.pending
        await self.checkpointer.tidy()  # first, in case retention was lowered to make room
        await self.checkpointer.save_if_due(log.done)
        if pending is None:
            self.rollouts.publish(log.done)
        self.accounts.open()
        self._last_row_at = time.monotonic()
        for step in range(log.done + 1, last + 1):
            rollout_batch, restores = await self._gather(step, pending)
            async with self.publisher.stepping:
                # One that was cut short is planned afresh, since a resume may have changed its settings.
                record, pending = self._record(step, rollout_batch, restores), None
                await self._carry_out(record, rollout_batch)
                self.waiting_for = "a checkpoint"
                await (self.checkpointer.save_if_due if restores is None else self.checkpointer.save)(step)
            self.usage.add(rollout_batch.played)
            if step % REPORT_EVERY_STEPS == 0 or step == last:
                self.usage.report_unused()
                self.usage.save()
            watch.check(step, rollout_batch)
        self.accounts.close()
        await self.checkpointer.save(last)
        self.waiting_for = "nothing: it is done"

    async def halt(self) -> None:
        """Let the step in hand end, begin no other, and checkpoint."""
        await self.publisher.stepping.acquire()
        if self.trainer.is_ready:  # otherwise the log has to do
            await self.checkpointer.save(self.run_store.steps.done)

    async def _gather(self, step: int, pending: StepRecord | None) -> tuple[RolloutBatch, int | None]:
        """A step's episodes, or for a rollback the version that it restores."""
        if pending is not None:
            return RolloutBatch(
                Batch([], 0, 0.0), self.run_store.ledger.episodes(pending.episodes)
            ), pending.restores
        if self.health.must_act:
            await self.checkpointer.settle()
            restores = await self.health.rollback_target()
            return self.rollouts.roll_back(), restores
        self.waiting_for = f"the batch of step {step}"
        return await self.colocation.next_batch(self.rollouts, version=step - 1), None

    def _record(self, step: int, rollout_batch: RolloutBatch, restores: int | None) -> StepRecord:
        record = plan_step(self.recipe, step, rollout_batch.episodes, self._threads(), self.health.lr_factor)
        record.restores = restores
        self.run_store.steps.record(record)
        return record

    async def _carry_out(self, record: StepRecord, rollout_batch: RolloutBatch) -> None:
        step, started = record.step, time.monotonic()
        self.waiting_for = f"the trainer to do step {step}"
        if record.restores is None:
            result = await self._step(record, rollout_batch.episodes)
        else:
            await self.trainer.rebuild(step)
            result = StepResult()
        trained = time.monotonic()
        self.waiting_for = f"the engines to take version {step}"
        is_rollback = record.restores is not None
        await self.publisher.publish(
            step, changed=is_rollback or result.applied_updates > 0, is_rollback=is_rollback
        )
        self.rollouts.publish(step)

        now = time.monotonic()
        row = batch_metrics(rollout_batch, record, self.usage) | self._throughput(now)
        row |= {f"train/{name}": value for name, value in result.metrics.items()}
        row |= {
            "train/packed_tokens": result.packed_tokens,
            "train/non_finite_updates": result.non_finite_updates,
        }
        row |= {"time/train": trained - started, "time/publish": now - trained}
        self._commit(
            record, rollout_batch, row | ({} if record.restores is None else {ROLLED_BACK: record.restores})
        )
        self._report(record, result)

    def _commit(self, record: StepRecord, rollout_batch: RolloutBatch, metrics: dict[str, float]) -> None:
        database, journal = self.run_store.database, self.run_store.journal
        solved = self._solved(rollout_batch.scored, record.step)
        scopes = self.conditions.training_scopes
        with database.transaction(), self.conditions.marking(database, scopes) as marks:
            metrics |= marks | ({CURRICULUM: 1} if self.recipe.curriculum.enabled else {})
            first_solved = TaskRecords(database).add(rollout_batch.scored, solved, record.step)
            if solved or not rollout_batch.scored:
                metrics["train/tasks_first_solved"] = first_solved
            self.run_store.steps.commit(record, row := journal.row(record.step, metrics))
        journal.step = record.step
        journal.metrics(row)

    def _solved(self, episodes: list[Episode], step: int) -> dict[int, bool]:
        """By episode id, for the sources whose recipe or rewards make it clear."""
        solved: dict[int, bool] = {}
        for source in self.recipe.source:
            own = [each for each in episodes if each.source == source.name]
            rule = self._solved_rules.setdefault(source.name, SolvedRule(source))
            try:
                solved |= zip([each.id for each in own], rule.judge(map(parts_of, own)), strict=True)
                if step == WARN_AFTER_STEPS:
                    rule.check_name()
            except SolvedUnclear as question:
                if source.name not in self._asked:
                    self._asked.add(source.name)
                    message = f"{question} Training doesn't need it, but the tasks' pass rates do."
                    self.run_store.journal.event("solved_unclear", message)
        return solved

    def _threads(self) -> int:
        """Every core if no other worker needs one, as in `sync` mode and on a run's last step."""
        shared = self.rollouts.is_playing or self.evaluation.is_busy
        return self.placement.trainer.threads if shared else self.placement.threads_alone

    async def _step(self, record: StepRecord, episodes: list[Episode]) -> StepResult:
        probe = MismatchProbe(record, episodes, self.rollouts.runners, self.router, self.trainer)
        try:
            if probe.goes_first or self.colocation.is_only_engine:
                await probe.task
            await self.colocation.stop_generating()
            result = await self.trainer.step(record, episodes)
            result.metrics |= await probe.metrics(result)
        finally:
            probe.task.cancel()
        if self.publisher.cache_is_older:
            # The gap is then no numerical disagreement, so it goes under another name.
            result.metrics = {
                name.replace("mismatch", "cache_drift"): value for name, value in result.metrics.items()
            }
        return result

    def _throughput(self, now: float) -> dict[str, float]:
        seconds, self._last_row_at = now - self._last_row_at, now
        before, self._counted = self._counted, replace(self.router.counts)
        return {
            "time/step": seconds,
            "engine/tokens_per_second": (self._counted.sampled - before.sampled) / seconds,
            "engine/prompt_tokens": self._counted.prompt - before.prompt,
            "engine/prefilled_tokens": self._counted.prefilled - before.prefilled,
        }

    def _report(self, record: StepRecord, result: StepResult) -> None:
        journal = self.run_store.journal
        if result.non_finite_updates:
            journal.event("non_finite", "An update was not finite, so it was skipped.")
        if record.restores is not None:
            message = (
                f"Step {record.step} put back the weights of step {record.restores}, and set aside what was "
                f"sampled since. The learning rate is now {self.health.lr_factor:g} times the recipe's."
            )
            journal.event("rollback", message, restores=record.restores)
