"""The evaluation loop: scores snapshots of the policy on engines of its own, in the background."""

import asyncio
import itertools
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from freewheel.config.recipe import Recipe
from freewheel.config.sections.rollout import EvalSettings
from freewheel.controller.eval_episodes import is_down, play_all, replay_failed
from freewheel.controller.summary import DISK_ERRORS
from freewheel.engines.remote import WorkerEngine
from freewheel.engines.router import Router
from freewheel.envs.loading import describe_fault
from freewheel.errors import InputError, RunError
from freewheel.monitoring.eval_scores import Scores, count, score
from freewheel.records import Episode, Snapshot
from freewheel.rollout.runner import RolloutRunner
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.worker import Client
from freewheel.startup.score_conditions import ScoreConditions
from freewheel.startup.starting_model import ModelInfo
from freewheel.store.files import read_lines
from freewheel.store.run_store import RunStore
from freewheel.weight_sync.snapshot_pool import SnapshotPool
from freewheel.workers.api import EngineApi
from freewheel.workers.manager import WorkerManager
from freewheel.workers.restarts import RestartPolicy

OUTAGE_SECONDS = 120.0
"""The longest that an evaluation waits for an outage to end. The last one holds up the run's end."""
OUTAGE_WAIT_SECONDS = 2.0


@dataclass
class _Job:
    snapshot: Snapshot
    due: list[EvalSettings]


class EvalLoop:
    """Waits for a snapshot, which `offer` wakes it for. It scores exactly one version at a time."""

    def __init__(
        self,
        recipe: Recipe,
        manager: WorkerManager,
        model: ModelInfo,
        runners: Mapping[str, RolloutRunner],
        pool: SnapshotPool,
        run_store: RunStore,
        conditions: ScoreConditions,
        restarts: RestartPolicy,
    ) -> None:
        self._restarts = restarts
        self._marking = partial(conditions.marking, run_store.database)
        self._recipe, self._manager, self._model, self._runners = recipe, manager, model, runners
        self._pool, self._ledger, self._journal = pool, run_store.ledger, run_store.journal
        self._jobs: deque[_Job] = deque()
        self._current: _Job | None = None
        self._offered = asyncio.Event()
        self._workers: list[Client[EngineApi]] = []
        self._ids = itertools.count(run_store.ledger.next_evaluated_id())
        self._is_finishing = False
        self._asked: set[str] = set()
        self._covered = {each.name: -1 for each in recipe.eval}
        """For each evaluation, the last step that was scored or is in line."""
        for row in read_lines(run_store.folder.metrics):
            self._covered |= {name: row["step"] for name in self._covered if f"eval/{name}/episodes" in row}

    @property
    def steps(self) -> list[int]:
        """Those that are being scored or are in line."""
        return [job.snapshot.version for job in (self._current, *self._jobs) if job]

    @property
    def is_busy(self) -> bool:
        return bool(self.steps)

    @property
    def waiting_for(self) -> str:
        return f"the episodes of step {self.steps[0]}" if self.is_busy else "a snapshot"

    def due(self, step: int) -> list[EvalSettings]:
        """One that a crash kept from being scored is made up for at the first step after it."""
        is_last = step == self._recipe.run.steps
        return [
            each
            for each in self._recipe.eval
            if self._covered[each.name] < (step if is_last else step - step % each.every)
        ]

    def finish(self) -> None:
        """Nothing more will be offered."""
        self._is_finishing = True
        self._offered.set()

    def offer(self, snapshot: Snapshot) -> None:
        """Returns at once. A snapshot that is still waiting gives way to this one, unless it is step 0's."""
        step = snapshot.version
        due = self.due(step)
        if not due:
            return
        if self._jobs and self._jobs[-1].snapshot.version > 0:
            skipped = self._jobs.pop()
            due = [each for each in self._recipe.eval if each in due or each in skipped.due]
            self._pool.release(skipped.snapshot)
            message = f"Evaluation is behind: it skips step {skipped.snapshot.version} for step {step}."
            self._journal.event("eval_skipped", message)
        self._jobs.append(_Job(self._pool.hold(snapshot), due))
        self._covered |= {each.name: step for each in due}
        self._offered.set()

    async def run(self) -> None:
        """Returns when all that was offered before `finish` has been scored."""
        while self._jobs or not self._is_finishing:
            if not self._jobs:
                self._offered.clear()
                await self._offered.wait()
                continue
            self._current = job = self._jobs.popleft()
            step = job.snapshot.version
            await self._restarts.supervise_evaluation(step, partial(self._attempt, job), self._stop_workers)
            self._pool.release(job.snapshot)
            self._current = None

    async def _attempt(self, job: _Job) -> None:
        """Raises `RunError` for any failure that training can go on after."""
        try:
            if not self._workers:
                longest = max(runner.token_limit for runner in self._runners.values())
                self._workers = await self._manager.start_evaluators(self._model.folder, longest)
                self._restarts.report_started(self._workers)
            deaths = [worker.raise_on_death() for worker in self._workers]
            await run_concurrently(self._evaluate(job), beside=deaths)
        except (*DISK_ERRORS, RunError):
            raise
        except InputError as error:
            raise RunError(str(error)) from error
        except Exception as error:
            raise RunError(f"{describe_fault(error)}.") from error

    async def _stop_workers(self) -> None:
        await self._manager.stop(*self._workers)
        self._workers = []

    async def _evaluate(self, job: _Job) -> None:
        step = job.snapshot.version
        if step == self._recipe.run.steps and self._recipe.evaluator.threads is None:
            for worker in self._workers:  # training is over, so its cores are free
                worker.tell(
                    EngineApi.set_threads,
                    max(1, (await self._manager.placement()).cores // len(self._workers)),
                )
        router = Router([WorkerEngine(worker) for worker in self._workers])
        await router.load(job.snapshot)
        concurrency = self._recipe.evaluator.max_running * len(self._workers)
        while job.due:
            settings = job.due[0]
            episodes = await play_all(settings, self._runners[settings.name], router, self._ids, concurrency)
            is_scorable = await self._wait_out_outage(settings.name, episodes, router, concurrency)
            self._ledger.add_evaluated(episodes, step, settings.name)
            scores = self._score(settings, episodes) if is_scorable else _unscored(settings.name, episodes)
            if scores.failures:
                self._journal.event("eval_episodes_failed", f"At step {step}, {scores.failures}")
            if scores.question and settings.name not in self._asked:
                self._asked.add(settings.name)
                self._journal.event("solved_unclear", scores.question)
            row = {f"eval/{settings.name}/{key}": value for key, value in scores.metrics.items()}
            with self._marking([f"eval/{settings.name}"]) as marks:
                self._journal.metrics(self._journal.row(step, row | marks))
            job.due.pop(0)

    def _score(self, settings: EvalSettings, episodes: list[Episode]) -> Scores:
        if not any(episode.error for episode in episodes):
            return score(episodes, settings)
        # Episodes that worked have been repeated, if there are any. Without a score, weights that mostly
        # time out would pass for no worse than the best.
        is_up = bool(self._ledger.last_scored(settings.name, 1))
        return score(episodes, settings, self._ledger.lowest_reward(settings.name), is_up=is_up)

    async def _wait_out_outage(
        self, name: str, episodes: list[Episode], router: Router, concurrency: int
    ) -> bool:
        """Replace the episodes that an outage failed. Says no if it lasts, or a newer snapshot waits."""
        runner = self._runners[name]
        clock = asyncio.get_running_loop().time
        deadline = clock() + min(self._recipe.tools.patience, OUTAGE_SECONDS)
        was_down = False
        while failed := [each for each in episodes if each.has_failed]:
            # Only an earlier step's episodes can show that a tool is down for all that call it.
            scored = [each for each in episodes if not each.error]
            scored += self._ledger.last_scored(name, len(episodes))
            if await is_down(failed, scored, runner, router):
                if self._jobs or clock() >= deadline:
                    return False
                was_down = True
                await asyncio.sleep(OUTAGE_WAIT_SECONDS)
            elif was_down:
                was_down = False
                episodes[:] = await replay_failed(episodes, runner, router, concurrency)
            else:
                break
        return True


def _unscored(name: str, episodes: list[Episode]) -> Scores:
    error = next(episode.error for episode in episodes if episode.has_failed)
    return Scores(count(episodes), f"{name} has no score, since episodes that worked now fail too: {error}")
