"""Runs the loops once, from whatever the run's folder holds, until the run ends, is stopped or stalls."""

import asyncio
from contextlib import AsyncExitStack, closing, suppress

from freewheel.controller.status import AttemptStatus
from freewheel.controller.wiring import RunParts
from freewheel.monitoring.stall_report import Pool, StallReporter
from freewheel.monitoring.summary import DISK_ERRORS
from freewheel.monitoring.watchdog import LoopGuard, Stalled, Watchdog
from freewheel.runtime.concurrency import run_concurrently
from freewheel.startup.engine_check import check_engines
from freewheel.startup.run_context import RunContext
from freewheel.startup.server_check import check_servers
from freewheel.store.journal import Row
from freewheel.store.run_store import RunStore


class RunAttempt:
    """Owns the order in which the parts start and stop. A resume or a stall begins a new one."""

    def __init__(self, context: RunContext, parts: RunParts, run_store: RunStore, guard: LoopGuard) -> None:
        self.status = AttemptStatus(context, parts, run_store)
        self._context = context
        self._parts = parts
        self._run_store = run_store
        stall_seconds = context.recipe.health.stall_seconds
        pools: list[Pool] = [*context.hosts, *filter(None, [parts.rollout_workers])]
        stalls = StallReporter(self.status, run_store, context.manager, pools, stall_seconds)
        self._watchdog = Watchdog(stall_seconds, self.status, stalls, guard, run_store.journal)
        context.manager.watcher.subscribe(parts.reporter.times.add, stalls.report)

    async def run(self) -> None:
        """When it is cancelled, it finishes the current step and checkpoints before it returns."""
        journal = self._run_store.journal
        journal.on_metrics.append(self._observe)
        work = asyncio.create_task(
            run_concurrently(self._train_and_evaluate(), beside=[self._watchdog.run()])
        )
        try:
            with closing(self._parts.workers.publisher):
                try:
                    await asyncio.shield(work)
                except asyncio.CancelledError:
                    with suppress(Stalled):  # or the run would be started again
                        await run_concurrently(self._parts.training.stop(), beside=[work])
                    raise
        finally:
            journal.on_metrics.remove(self._observe)
            with suppress(*DISK_ERRORS):  # a resume does the same, and the first error is the one to report
                self._run_store.ledger.abandon(journal.step)
                self._parts.reporter.usage.save()

    async def _train_and_evaluate(self) -> None:
        parts = self._parts
        await run_concurrently(self._train(), parts.evaluation.run())
        parts.health.conclude()
        self._context.model_lock.close()
        await parts.checkpointer.apply_retention(is_over=True)
        await parts.health.raise_if_collapsed()

    async def _train(self) -> None:
        parts = self._parts
        beside = [parts.workers.run(), parts.checkpointer.run()]
        async with AsyncExitStack() as cleanup:
            if parts.rollout_workers:
                beside.append(parts.rollout_workers.run())
                cleanup.push_async_callback(parts.rollout_workers.stop)
            await run_concurrently(self._start_loops(), beside=beside)
        parts.evaluation.finish()
        await parts.workers.stop()

    async def _start_loops(self) -> None:
        parts = self._parts
        publisher = parts.workers.publisher
        version = self._run_store.steps.done
        await parts.workers.trainer.ready()  # before the lock, or a stop would wait for a whole replay
        for kind, message in (await parts.workers.trainer.notices()).items():
            self._run_store.journal.event(kind, message)
        await check_servers(self._context, parts.workers, self._run_store.journal)
        async with publisher.stepping:
            await publisher.publish(version, changed=True)
        await publisher.wait_until_synced()
        await check_engines(self._context, parts.workers, version)
        if parts.rollout_workers:
            await parts.rollout_workers.wait_until_ready()
        last_step = self._context.recipe.run.steps
        beside = [parts.rollouts.run(), parts.training.teaching.run()]
        await run_concurrently(parts.training.run(last_step), beside=beside)

    def _observe(self, row: Row) -> None:
        self._parts.health.observe(row)
        self._parts.checkpointer.record_best()
