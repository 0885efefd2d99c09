"""The evaluation loop: scores snapshots of the policy on engines of its own, in the background."""

import asyncio
from collections import deque
from dataclasses import dataclass
from functools import partial

from freewheel.config.sections.rollout import EvalSettings
from freewheel.controller.eval_runner import EvalRunner
from freewheel.engines.remote import WorkerEngine
from freewheel.engines.router import Router
from freewheel.envs.loading import describe_fault
from freewheel.errors import InputError, RunError
from freewheel.monitoring.eval_scores import Scores
from freewheel.monitoring.summary import DISK_ERRORS
from freewheel.records import Snapshot
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.worker import Client
from freewheel.startup.run_context import RunContext
from freewheel.store.files import read_lines
from freewheel.store.run_store import RunStore
from freewheel.weight_sync.snapshot_pool import SnapshotPool
from freewheel.workers.api import EngineApi
from freewheel.workers.restarts import RestartPolicy


@dataclass
class _Job:
    """A snapshot, and the evaluations that it has yet to get. A retry skips those that are done."""

    snapshot: Snapshot
    due: list[EvalSettings]


class EvalLoop:
    """Scores exactly one version at a time, and skips versions when it falls behind.

    It blocks until the publisher offers a snapshot, and then on its own engines and environments. Only the
    end of the run waits for it.
    """

    def __init__(
        self, context: RunContext, run_store: RunStore, pool: SnapshotPool, restarts: RestartPolicy
    ) -> None:
        self._context = context
        self._recipe = context.recipe
        self._manager = context.manager
        self._run_store = run_store
        self._journal = run_store.journal
        self._pool = pool
        self._restarts = restarts
        self._jobs: deque[_Job] = deque()
        self._current: _Job | None = None
        self._offered = asyncio.Event()
        self._is_finishing = False
        self._workers: list[Client[EngineApi]] = []
        self._runner = EvalRunner(
            context.eval_runners, run_store.ledger, self._recipe.tools.patience, lambda: bool(self._jobs)
        )
        self._reported_unclear: set[str] = set()
        self._reported_limits: set[str] = set()
        self._last_steps = {settings.name: -1 for settings in self._recipe.eval}
        """For each evaluation, the last step that was scored or is queued."""
        for row in read_lines(run_store.folder.metrics):
            for name in self._last_steps:
                if f"eval/{name}/episodes" in row:
                    self._last_steps[name] = row["step"]

    @property
    def steps(self) -> list[int]:
        """The steps that are being scored or are queued."""
        return [job.snapshot.version for job in (self._current, *self._jobs) if job]

    @property
    def is_busy(self) -> bool:
        return bool(self.steps)

    @property
    def waiting_for(self) -> str:
        return f"the episodes of step {self.steps[0]}" if self.is_busy else "a snapshot"

    def due(self, step: int) -> list[EvalSettings]:
        """An evaluation that a crash prevented is due at the first step after it."""
        is_last = step == self._recipe.run.steps
        due = []
        for settings in self._recipe.eval:
            scheduled_step = step if is_last else step - step % settings.every
            if self._last_steps[settings.name] < scheduled_step:
                due.append(settings)
        return due

    def offer(self, snapshot: Snapshot) -> None:
        """Returns at once. A snapshot that is still queued gives way to this one, unless it is step 0's."""
        step = snapshot.version
        due = self.due(step)
        if not due:
            return
        if self._jobs and self._jobs[-1].snapshot.version > 0:
            skipped = self._jobs.pop()
            due = [settings for settings in self._recipe.eval if settings in due or settings in skipped.due]
            self._pool.release(skipped.snapshot)
            message = f"Evaluation is behind: it skips step {skipped.snapshot.version} for step {step}."
            self._journal.event("eval_skipped", message)
        self._jobs.append(_Job(self._pool.hold(snapshot), due))
        self._last_steps |= {settings.name: step for settings in due}
        self._offered.set()

    def finish(self) -> None:
        """Nothing more will be offered."""
        self._is_finishing = True
        self._offered.set()

    async def run(self) -> None:
        """Returns when all that was offered before `finish` has been scored."""
        while self._jobs or not self._is_finishing:
            if not self._jobs:
                self._offered.clear()
                await self._offered.wait()
                continue
            job = self._jobs.popleft()
            self._current = job
            step = job.snapshot.version
            await self._restarts.supervise_evaluation(step, partial(self._try_job, job), self._stop_workers)
            self._pool.release(job.snapshot)
            self._current = None

    async def _try_job(self, job: _Job) -> None:
        """Raises `RunError` for any failure that training can go on after."""
        try:
            if not self._workers:
                await self._start_workers()
            deaths = [worker.raise_on_death() for worker in self._workers]
            await run_concurrently(self._evaluate(job), beside=deaths)
        except (*DISK_ERRORS, RunError):
            raise
        except InputError as error:
            raise RunError(str(error)) from error
        except Exception as error:
            raise RunError(f"{describe_fault(error)}.") from error

    async def _start_workers(self) -> None:
        context = self._context
        self._workers = await self._manager.start_evaluators(context.model.folder, context.eval_token_limit)
        self._restarts.report_started(self._workers)

    async def _stop_workers(self) -> None:
        await self._manager.stop(*self._workers)
        self._workers = []

    async def _evaluate(self, job: _Job) -> None:
        step = job.snapshot.version
        if step == self._recipe.run.steps and self._recipe.evaluator.threads is None:
            # Training is over, so its cores are free.
            threads = max(1, self._manager.known_placement.cores // len(self._workers))
            for worker in self._workers:
                worker.tell(EngineApi.set_threads, threads)
        router = Router([WorkerEngine(worker) for worker in self._workers])
        await router.load(job.snapshot)
        concurrency = self._recipe.evaluator.max_running * len(self._workers)
        while job.due:
            settings = job.due[0]
            scores = await self._runner.run(settings, step, router, concurrency)
            self._report(settings.name, step, scores)
            job.due.pop(0)

    def _report(self, name: str, step: int, scores: Scores) -> None:
        if scores.failures:
            self._journal.event("eval_episodes_failed", f"At step {step}, {scores.failures}")
        if scores.question and name not in self._reported_unclear:
            self._reported_unclear.add(name)
            self._journal.event("solved_unclear", scores.question)
        for limit, note in scores.limits.items():
            if limit not in self._reported_limits:
                self._reported_limits.add(limit)
                self._journal.event("limit_reached", f"At step {step}, {note}")
        metrics = {f"eval/{name}/{key}": value for key, value in scores.metrics.items()}
        with self._context.conditions.marking(self._run_store.database, [f"eval/{name}"]) as marks:
            self._journal.metrics(self._journal.row(step, metrics | marks))
