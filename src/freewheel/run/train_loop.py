"""The train loop: batch, record, step, publish."""

import asyncio
import time
from dataclasses import dataclass, field, replace

from freewheel.algorithms.diagnostics import mismatch
from freewheel.engines.router import Router, TokenCounts
from freewheel.recipe.recipe import Recipe
from freewheel.records import Episode, StepRecord, StepResult
from freewheel.run.batch_metrics import batch_metrics
from freewheel.run.lender import Lender
from freewheel.run.placement import Placement
from freewheel.run.publisher import Publisher
from freewheel.run.rollout_loop import Harvest, RolloutLoop
from freewheel.run.signal_watch import SignalWatch
from freewheel.run.step_plan import plan_step
from freewheel.run.time_accounts import TimeAccounts
from freewheel.run.usage import REPORT_EVERY_STEPS, Usage
from freewheel.runtime.worker import Worker
from freewheel.store.episodes import EpisodeWriter
from freewheel.store.folder import RunFolder
from freewheel.store.journal import Journal

PROBE_TOKENS = 16


@dataclass
class TrainLoop:
    """Waits for a batch, which the rollout loop wakes it for, and for the trainer. Never for evaluation."""

    recipe: Recipe
    trainer: Worker
    placement: Placement
    router: Router
    rollouts: RolloutLoop
    publisher: Publisher
    lender: Lender
    accounts: TimeAccounts
    folder: RunFolder
    store: EpisodeWriter
    journal: Journal
    usage: Usage
    _counted: TokenCounts = field(default_factory=TokenCounts)
    _stepping_short: bool = False

    async def run(self) -> None:
        watch = SignalWatch(self.recipe, self.journal)
        await self._checkpoint(0)
        await self._publish(0, changed=True)
        self.accounts.open()
        last_row_at = time.monotonic()
        for step in range(1, self.recipe.run.steps + 1):
            harvest = await self.lender.next_batch(self.rollouts, version=step - 1)
            started = time.monotonic()
            record = plan_step(self.recipe, step, harvest.episodes, self._threads())
            self.store.record_step(record)
            result = await self._step(record, harvest.episodes)
            trained = time.monotonic()
            await self._publish(step, changed=result.applied_updates > 0)
            self.store.settle(record.episodes, "trained", step)
            self.journal.step = step

            now = time.monotonic()
            row = batch_metrics(harvest, record, self.usage.tools) | self._throughput(now - last_row_at)
            row |= {f"train/{name}": value for name, value in result.metrics.items()}
            row |= {"train/packed_tokens": result.packed_tokens, "time/train": trained - started}
            self.journal.metrics(step, row | {"time/publish": now - trained})
            last_row_at = now
            self._report_oddities(harvest, result)
            self.usage.add(harvest.played)
            if step % REPORT_EVERY_STEPS == 0 or step == self.recipe.run.steps:
                self.usage.report_unused()
                self.folder.write_json(self.folder.usage, self.usage.counts())
            if step % self.recipe.checkpoint.every == 0 and step < self.recipe.run.steps:
                await self._checkpoint(step)
            watch.check(step, harvest)
        self.accounts.close()
        await self._checkpoint(self.recipe.run.steps)

    def _threads(self) -> int:
        """Every core if no other worker needs one, as in `sync` mode and on a run's last step."""
        shared = self.rollouts.is_playing or self.publisher.evaluation.is_busy
        return self.placement.trainer.threads if shared else self.placement.threads_alone

    async def _step(self, record: StepRecord, episodes: list[Episode]) -> StepResult:
        probing = asyncio.create_task(self._probe(record, episodes))
        try:
            if self.lender.is_only_engine:
                await probing
            self.lender.reclaim()
            result: StepResult = await self.trainer.call("step", record, [each.traces for each in episodes])
            if engine_logprobs := await probing:
                result.metrics |= mismatch(result.probe_logprobs[: len(engine_logprobs)], engine_logprobs)
        finally:
            probing.cancel()
        if self.publisher.cache_is_older:
            # The gap is then no numerical disagreement, so it goes under another name.
            result.metrics = {
                name.replace("mismatch", "cache_drift"): value for name, value in result.metrics.items()
            }
        return result

    async def _probe(self, record: StepRecord, episodes: list[Episode]) -> list[float]:
        """The engines hold the very weights that this step starts from, so they can score while it runs."""
        if record.probe is None:
            return []
        trace = episodes[record.probe[0]].traces[record.probe[1]]
        first = trace.action_mask.index(1)
        count = min(PROBE_TOKENS, trace.turn_ends[0] - first)
        return await self.router.score(trace.tokens[: first + count], count, record.temperature)

    async def _publish(self, version: int, *, changed: bool) -> None:
        await self.publisher.publish(version, changed=changed)
        self.rollouts.publish(version)

    async def _checkpoint(self, step: int) -> None:
        with self.folder.new_checkpoint(step) as path:
            await self.trainer.call("save_checkpoint", path)
        await asyncio.to_thread(self.folder.keep_newest_checkpoints, self.recipe.checkpoint.keep)
        if (keep := self.recipe.store.keep_steps) is not None:
            # A replay may start from any checkpoint that is left.
            self.store.prune(min(step - keep, self.folder.checkpoint_steps()[0]))

    def _throughput(self, seconds: float) -> dict[str, float]:
        before, self._counted = self._counted, replace(self.router.counts)
        return {
            "time/step": seconds,
            "engine/tokens_per_second": (self._counted.sampled - before.sampled) / seconds,
            "engine/prompt_tokens": self._counted.prompt - before.prompt,
            "engine/prefilled_tokens": self._counted.prefilled - before.prefilled,
        }

    def _report_oddities(self, harvest: Harvest, result: StepResult) -> None:
        if result.non_finite_updates:
            self.journal.event("non_finite", "A gradient was not finite, so its update was skipped.")
        short = harvest.batch.empty_places > 0
        if short and not self._stepping_short:
            self.journal.event(
                "short_batch",
                f"Over {self.recipe.schedule.max_filtered_groups} groups in a row had equal rewards "
                f"and were filtered, so this step has {len(harvest.episodes)} episodes. "
                "The tasks may be too easy or too hard.",
            )
        self._stepping_short = short
