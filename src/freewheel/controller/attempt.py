"""One unbroken stretch of a run. It starts from whatever the folder holds, which at first is nothing."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from freewheel.config.recipe import Recipe
from freewheel.controller.checkpointer import Checkpointer
from freewheel.controller.context import RunContext, Workers
from freewheel.controller.eval_loop import EvalLoop
from freewheel.controller.rollout_loop import RolloutLoop, read_cursor
from freewheel.controller.summary import DISK_ERRORS, record_failure
from freewheel.controller.train_loop import TrainLoop
from freewheel.engines.protocol import Engine, EngineLost
from freewheel.engines.router import Router
from freewheel.errors import RunError
from freewheel.monitoring.failures import FailureMonitor
from freewheel.monitoring.health_reporter import HealthReporter
from freewheel.monitoring.mismatch import TEXT, MismatchCheck
from freewheel.monitoring.stall_report import task_stacks, thread_stacks, write_report
from freewheel.monitoring.step_times import StepTimes
from freewheel.monitoring.usage import UsageCounter
from freewheel.monitoring.watchdog import LoopGuard, Stalled, Watchdog
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.worker import Worker
from freewheel.schedule.scheduler import RunShape, Scheduler
from freewheel.store.journal import Row
from freewheel.store.run_store import RunStore
from freewheel.weight_sync.broadcaster import WeightBroadcaster
from freewheel.weight_sync.publisher import WeightPublisher
from freewheel.weight_sync.snapshot_pool import SnapshotPool
from freewheel.workers.colocated_engines import ColocatedRanks, ColocatedServers
from freewheel.workers.colocation import Colocation
from freewheel.workers.engine_supervisor import EngineSupervisor
from freewheel.workers.placement import WorkerPlacement
from freewheel.workers.restarts import RestartPolicy
from freewheel.workers.trainer_supervisor import TrainerSupervisor


class RunAttempt:
    """Wires the three loops together. They meet only at the buffer, the weight version and the store."""

    def __init__(
        self,
        recipe: Recipe,
        run_store: RunStore,
        cast: RunContext,
        hired: Workers,
        restarts: RestartPolicy,
        guard: LoopGuard,
    ) -> None:
        self._recipe, self._run_store, self._cast, self._guard = recipe, run_store, cast, guard
        manager, journal, router = cast.manager, run_store.journal, Router([])
        restarts.report_started(hired.workers)
        pool, placement = SnapshotPool(run_store.folder.path / "weights"), manager.known_placement
        self._accounts, self._hired = StepTimes(recipe, journal), hired
        manager.watcher.subscribe(self._accounts.add, self._report_stall)
        guard.last_words = self._last_words
        for host in cast.hosts:
            host.on_worker_lost = partial(restarts.count_lost_env_worker, host.settings.name)
        self._trainer = TrainerSupervisor(
            hired.trainer, manager.replace_trainer, run_store, restarts, starts_at_zero=cast.is_start
        )
        self._failures = FailureMonitor(journal, len(recipe.source), recipe.tools.patience)
        self._failures.skipped_tasks = run_store.ledger.skipped_tasks()
        revisit = recipe.curriculum.revisit if recipe.curriculum.enabled else 1.0
        self._rollouts = RolloutLoop(
            self._scheduler(),
            cast.runners,
            router,
            run_store.database,
            journal,
            self._failures,
            recipe.run.seed,
            revisit,
            cast.conditions.changed(run_store.database),
        )
        self._evaluation = EvalLoop(
            recipe, manager, cast.model, cast.examiners, pool, run_store, cast.conditions, restarts
        )
        urls = {
            worker.name: place.url for worker, place in zip(hired.engines, placement.engines, strict=True)
        }
        broadcaster = WeightBroadcaster(self._trainer, urls, recipe.engine.timeout)
        self._publisher = WeightPublisher(
            self._trainer,
            router,
            broadcaster,
            self._evaluation,
            pool,
            to_engines=placement.to_engines if placement.engines else None,
            to_evaluators=placement.to_evaluators,
            keep_cache_syncs=recipe.engine.keep_cache_syncs,
        )
        # The run goes on without an engine, so one can wait for as long as the cluster has no room for it.
        replace_engine = partial(manager.replace_engine, wait_forever=True)
        self._engines = [
            EngineSupervisor(engine, replace_engine, restarts, router, self._publisher)
            for engine in hired.engines
        ]
        self._health = HealthReporter(recipe, run_store)
        self._checkpointer = Checkpointer(
            recipe, self._trainer, run_store, self._health.retention, lambda: self._evaluation.steps
        )
        tools = {name: runner.task_source.host.tool_names for name, runner in cast.runners.items()}
        self._usage = UsageCounter(tools, cast.resources, run_store.folder.usage, journal)
        loan = (
            ColocatedServers(
                self._trainer,
                self._publisher,
                hired.colocated_servers,
                manager.replace_engine,
                restarts,
            )
            if hired.colocated_servers
            else ColocatedRanks(self._trainer)
        )
        self._colocation = Colocation(loan, router, enabled=recipe.lends, is_only_engine=not self._engines)
        self._training = TrainLoop(
            recipe=recipe,
            trainer=self._trainer,
            placement=placement,
            router=router,
            rollouts=self._rollouts,
            publisher=self._publisher,
            evaluation=self._evaluation,
            colocation=self._colocation,
            checkpointer=self._checkpointer,
            health=self._health,
            accounts=self._accounts,
            run_store=run_store,
            usage=self._usage,
            conditions=cast.conditions,
        )

    async def run(self) -> None:
        """When it is cancelled, it ends the step in hand and checkpoints before it leaves."""
        listeners = self._run_store.journal.on_metrics
        listeners.append(self._observe)
        work = asyncio.create_task(run_concurrently(self._work(), beside=[self._watchdog().run()]))
        try:
            with closing(self._publisher):
                try:
                    await asyncio.shield(work)
                except asyncio.CancelledError:
                    with suppress(Stalled):  # or the run would be started again
                        await run_concurrently(self._training.halt(), beside=[work])
                    raise
        finally:
            listeners.remove(self._observe)
            with suppress(*DISK_ERRORS):  # a resume does the same, and the first error is the one to tell
                self._run_store.ledger.abandon(self._run_store.journal.step)
                self._usage.save()

    def details(self) -> dict[str, Any]:
        """For the summary."""
        skipped = len(self._failures.skipped_tasks)
        costs = {worker.name: worker.costs for worker in self._stepping_workers if worker.costs}
        details: dict[str, Any] = {"health": self._health.summary(), "skipped_tasks": skipped, "costs": costs}
        details["export"] = self._health.advice()
        placement = self._cast.manager.known_placement
        if placement.trainer.device == "cpu" and not self._recipe.cluster.address:
            details["cores"] = placement.cores
        return details | self._accounts.summary()

    @property
    def _stepping_workers(self) -> list[Worker]:
        return [
            *self._trainer.group.ranks,
            *(post.worker for post in self._engines),
            *self._hired.colocated_servers,
        ]

    def _scheduler(self) -> Scheduler:
        recipe, run_store = self._recipe, self._run_store
        shape = RunShape(
            recipe.run.steps,
            recipe.groups_per_batch,
            recipe.rollout.group_size,
            recipe.algorithm.filter_groups,
        )
        weights = {source.name: source.weight for source in recipe.source}
        version = run_store.steps.done + bool(run_store.steps.pending)
        return Scheduler(
            recipe.schedule, shape, weights, time.monotonic, version, read_cursor(run_store.database)
        )

    async def _work(self) -> None:
        await run_concurrently(self._train(), self._evaluation.run())
        self._health.conclude()
        self._cast.holds.close()
        await self._checkpointer.tidy(is_over=True)
        if self._health.must_act:
            target = await self._health.rollback_target()
            best = (self._health.advice() or {}).get("step", target)
            raise RunError(
                f"The policy collapsed as the run ended. Export the checkpoint of step {best}, "
                f"or resume with more run.steps to roll back to step {target}."
            )

    async def _train(self) -> None:
        helpers = [self._trainer.run(), self._checkpointer.run(), *(post.run() for post in self._engines)]
        await run_concurrently(self._check_and_step(), beside=helpers)
        self._evaluation.finish()
        workers = self._stepping_workers
        # For their spans. One that is still loading has none, and may take minutes.
        reports = [worker.ping() for worker in workers if worker.has_answered]
        await asyncio.gather(*reports, return_exceptions=True)
        await self._cast.manager.stop(*workers)

    async def _check_and_step(self) -> None:
        await self._trainer.ready()  # first, or a stop would have to wait for a whole replay
        async with self._publisher.stepping:
            await self._publisher.publish(self._run_store.steps.done, changed=True)
        await self._publisher.synced()
        await self._check_mismatch()
        await run_concurrently(self._training.run(), beside=[self._rollouts.run()])

    async def _check_mismatch(self) -> None:
        recipe, placement = self._recipe, self._cast.manager.known_placement
        prompt = self._cast.model.renderer.vocabulary.encode(TEXT)

        async def check(name: str, place: WorkerPlacement, engine: Callable[[], Awaitable[Engine]]) -> None:
            limits = (
                (place.dtype, placement.trainer.dtype),
                recipe.health.max_mismatch,
                recipe.trainer.routing_replay,
                recipe.rollout.support_limit,
                recipe.rollout.top_p,
            )
            comparison = MismatchCheck(prompt, self._cast.longest, recipe.rollout.temperature, *limits)
            while True:
                with suppress(EngineLost):
                    await comparison.run(name, await engine(), self._trainer.logprobs)
                    return

        async def lent() -> Engine:
            return (await self._colocation.start_generating(self._run_store.steps.done))[-1]

        posts = zip(self._engines, placement.engines, strict=True)
        await run_concurrently(
            *(check(post.worker.name, place, post.wait_until_synced) for post, place in posts)
        )
        if not self._engines or placement.colocated_servers or (recipe.lends and len(placement.trainers) > 1):
            await check("lent engine", (placement.colocated_servers or placement.trainers)[-1], lent)
            await self._colocation.stop_generating()

    def _observe(self, row: Row) -> None:
        self._health.observe(row)
        self._checkpointer.name_the_best()

    def _watchdog(self) -> Watchdog:
        manager, run_store = self._cast.manager, self._run_store

        def progress() -> object:
            if (starts := self._rollouts.starts_despite_outage) is not None:
                return (
                    run_store.journal.step,
                    starts,
                    self._trainer.group.ranks[0].progress,
                )  # probes keep engines busy
            own = (
                run_store.journal.step,
                self._rollouts.started,
                self._evaluation.steps,
                run_store.checkpoints.bytes_read,
            )
            return own, [(worker.pid, worker.progress) for worker in manager.workers]

        def time_for_episodes() -> float:
            is_playing = self._rollouts.is_playing or self._evaluation.is_busy
            return is_playing * max(
                each.episode_timeout for each in (*self._recipe.source, *self._recipe.eval)
            )

        return Watchdog(
            self._recipe.health.stall_seconds,
            progress,
            lambda: manager.is_waiting,
            time_for_episodes,
            self._report_stall,
            self._guard,
            run_store.journal,
        )

    def _waits(self) -> list[str]:
        waits = [
            f"The train loop waits for {self._training.waiting_for}.",
            f"The rollout loop waits for {self._rollouts.waiting_for}.",
            f"The evaluation loop waits for {self._evaluation.waiting_for}.",
        ]
        if self._checkpointer.writing is not None:
            waits.append(f"The checkpoint of step {self._checkpointer.writing} is being written.")
        for worker in self._cast.manager.workers:
            calls = (
                ", ".join(f"{count} of {method}" for method, count in worker.pending_calls.items())
                or "nothing"
            )
            waits.append(f"The {worker.name} owes {calls}, and was last heard {worker.silence:.0f} s ago.")
        return waits

    async def _report_stall(self, account: str) -> None:
        waits, stacks = self._waits(), task_stacks() | thread_stacks()
        stacks |= await self._cast.manager.stacks()
        for host in self._cast.hosts:
            stacks |= await host.stacks()
        with suppress(OSError):  # the event still says what each part waits for
            account += (
                f" The stacks are in {write_report(self._run_store.folder.stalls, account, waits, stacks)}."
            )
        self._run_store.journal.event("stall", f"{account} {waits[0]}", waits=waits)

    def _last_words(self) -> str:
        """Called from the guard's thread."""
        account = (
            f"The controller was blocked for over {self._recipe.health.stall_seconds:g} s. "
            "An environment with tools.workers = 0 runs in it, and must never block."
        )
        report = write_report(self._run_store.folder.stalls, account, self._waits(), thread_stacks())
        account += f" The stacks are in {report}."
        self._run_store.journal.on_event.clear()  # they belong to the loop's thread
        if not self._run_store.folder.summary.exists():
            record_failure(self._run_store, self.details(), account)
        return account
