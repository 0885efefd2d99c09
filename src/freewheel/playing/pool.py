"""Rollout workers as the rollout loop sees them: episodes get played, whichever processes die."""

import asyncio
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from freewheel.assistants.second_models import SecondModels
from freewheel.config.recipe import Recipe
from freewheel.engines.router import Router
from freewheel.playing.api import Assignment, Played, RoleSpec, RolloutApi, RolloutSpec, Spawned
from freewheel.playing.engine_assignments import EngineAssignments
from freewheel.playing.placement import rollout_worker_names
from freewheel.playing.remote import RemoteWorker, Surroundings
from freewheel.records import Episode, Span
from freewheel.redaction import KNOWN
from freewheel.rollout.continuation.log import TurnLog
from freewheel.rollout.runner import RolloutRunner
from freewheel.rollout.spawning import CANCELLED, PromptTooLong
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.peers.handshake import new_key
from freewheel.runtime.protocol import Runtime
from freewheel.runtime.worker import WorkerDied
from freewheel.store.continuation.turn_logs import LogEntry
from freewheel.store.run_store import RunStore
from freewheel.workers.restarts import RestartPolicy

STACK_SECONDS = 5.0


class _Playing(NamedTuple):
    """An episode that a worker has, with a stand-in for each sub-episode that it has spawned."""

    episode: Episode
    spawned: list[Episode]
    on_restart: Callable[[], None]


class RolloutWorkers:
    """A group's episodes go to one worker, which then tokenises their prompt once. See `api.py`."""

    def __init__(
        self,
        recipe: Recipe,
        model: Path,
        runners: Mapping[str, RolloutRunner],
        models: SecondModels,
        runtime: Runtime,
        run_store: RunStore,
        router: Router,
        restarts: RestartPolicy,
    ) -> None:
        """`runners` are the controller's own. Their hosts hold the limits on tools for the whole run."""
        roles = {
            role: played for runner in runners.values() for role, played in runner.task_source.roles.items()
        }
        role_specs = {
            role: RoleSpec(played.reward_version, played.host.rebuilding, played.host.sources)
            for role, played in roles.items()
        }
        run = run_store.folder.path.absolute()
        spec = RolloutSpec(recipe, model, run, role_specs, sys.path, KNOWN, new_key())
        self._around = Surroundings(
            runtime,
            spec,
            run_store,
            restarts,
            router,
            EngineAssignments(router, spec.peer_key),
            models,
            {role: played.host for role, played in roles.items()},
            self._note_spawn,
            self._note_restart,
            lambda name, spans: self.on_spans(name, spans),
            self._fail,
        )
        self.on_spans: Callable[[str, list[Span]], None] = lambda name, spans: None
        """Is given a worker's name, and its new spans."""
        self._runners = runners
        self._started: dict[str, RemoteWorker] = {}
        self._ready: list[RemoteWorker] = []
        self._became_ready = asyncio.Event()
        self._failure: asyncio.Future[BaseException] = asyncio.Future()
        self._of_group: dict[int, RemoteWorker] = {}
        self._group_episodes: Counter[int] = Counter()
        self._playing: dict[int, _Playing] = {}

    @property
    def waits(self) -> list[str]:
        """For a stall report."""
        return [
            f"The {worker.name} has {worker.episodes} episodes. "
            f"It was last heard {worker.client.silence:.0f} s ago."
            for worker in self._started.values()
        ]

    @property
    def costs(self) -> dict[str, dict[str, float]]:
        """What their work costs, by their names."""
        return {name: worker.client.costs for name, worker in self._started.items() if worker.client.costs}

    async def run(self) -> None:
        """Starts the workers, and replaces those that die. It ends only by raising. Then call `stop`."""
        supervising = [
            self._around.restarts.supervise(
                name, partial(self._serve, name), partial(self._clean_up_after, name)
            )
            for name in rollout_worker_names(self._around.spec.recipe)
        ]
        await run_concurrently(asyncio.shield(self._failure), beside=supervising)
        raise self._failure.result()

    async def wait_until_ready(self) -> None:
        """Until all are, or the first of them would get all the episodes that a run begins with."""
        while len(self._ready) < self._around.spec.recipe.rollout.workers:
            self._became_ready.clear()
            await self._became_ready.wait()

    async def stop(self) -> None:
        """Call it once no episode is running. The turn logs stay for a resume."""
        workers = list(self._started.values())
        try:
            await asyncio.gather(*(worker.shut_down() for worker in workers))
        finally:
            await asyncio.gather(*(worker.kill() for worker in workers))

    async def stacks(self) -> dict[str, str]:
        stacks = await self._around.runtime.stacks()
        for worker in list(self._ready):
            with suppress(TimeoutError, WorkerDied):  # its own stack says why
                stacks |= await asyncio.wait_for(worker.client.call(RolloutApi.stacks), STACK_SECONDS)
        return stacks

    async def play(
        self,
        episode: Episode,
        log: TurnLog | None,
        on_restart: Callable[[], None],
        is_dropped: Callable[[], bool],
    ) -> None:
        """As `RolloutRunner.play`. If it is cancelled and `is_dropped`, its log is deleted."""
        runner = self._runners[episode.source]
        group = episode.group
        self._group_episodes[group] += 1
        try:
            with self._around.router.episode(group):
                while True:
                    worker = await self._worker_for(group)
                    try:
                        return await self._play_on(worker, episode, log, on_restart, is_dropped)
                    except WorkerDied:
                        log = TurnLog(*(await asyncio.shield(worker.left_logs)).get(episode.id, ()))
                    if not runner.can_continue(log):
                        log = None
                        episode.restarts += 1
                        on_restart()
        finally:
            self._group_episodes[group] -= 1
            if not self._group_episodes[group]:
                del self._group_episodes[group]
                self._of_group.pop(group, None)

    async def add_group_reward(self, episodes: Sequence[Episode]) -> None:
        """As the function of that name, in a worker that reads the episodes from their files."""
        while True:
            await self._wait_for_any()
            with suppress(WorkerDied):
                scored = await self._least_loaded().client.call(RolloutApi.score_group, list(episodes))
                break
        for episode, fields in zip(episodes, scored.fields, strict=True):
            vars(episode).update(fields)
        if scored.fault:
            raise scored.fault

    async def _play_on(
        self,
        worker: RemoteWorker,
        episode: Episode,
        log: TurnLog | None,
        on_restart: Callable[[], None],
        is_dropped: Callable[[], bool],
    ) -> None:
        entry = LogEntry(log.turns, log.snapshot) if log else None
        assignment = Assignment(
            episode.id, episode.source, episode.group, episode.task, episode.restarts, entry
        )
        spawned: list[Episode] = []
        self._playing[episode.id] = _Playing(episode, spawned, on_restart)
        worker.episodes += 1
        reply = worker.client.call(RolloutApi.play, assignment)
        try:
            played = await asyncio.shield(reply)
        except asyncio.CancelledError:
            worker.client.tell(RolloutApi.cancel, episode.id, keeps_log=not is_dropped())
            with suppress(WorkerDied):
                self._fill_in(episode, spawned, await reply, worker)
            raise
        finally:
            worker.episodes -= 1
            del self._playing[episode.id]
        self._fill_in(episode, spawned, played, worker)
        if played.is_too_long:
            raise PromptTooLong(episode.error)

    def _fill_in(
        self, episode: Episode, spawned: list[Episode], played: Played, worker: RemoteWorker
    ) -> None:
        """In place, since `LimitPenalties` knows each sub-episode by its stand-in."""
        worker.add_totals(played.totals)
        vars(episode).update(played.fields)
        stand_ins = {}
        for stand_in, sub_episode in zip(spawned, played.spawned, strict=True):
            vars(stand_in).update(vars(sub_episode))
            stand_ins[id(sub_episode)] = stand_in
        for member in (episode, *spawned):
            member.sub_episodes = [stand_ins[id(sub_episode)] for sub_episode in member.sub_episodes]
        for role, names in played.agent_tools.items():
            self._around.hosts[role].agent_tools |= dict.fromkeys(names)

    def _note_spawn(self, notice: Spawned) -> None:
        if notice.root not in self._playing:  # it was cancelled twice, and no longer waits for its worker
            return
        root, spawned, _ = self._playing[notice.root]
        # It keeps this error only if its worker is lost.
        spawned.append(
            Episode(root.task, root.id, root.source, root.group, agent=notice.agent, error=CANCELLED)
        )
        self._runners[root.source].on_spawn(spawned[-1])

    def _note_restart(self, episode: int) -> None:
        if episode in self._playing:
            self._playing[episode].on_restart()

    async def _worker_for(self, group: int) -> RemoteWorker:
        await self._wait_for_any()
        if group not in self._of_group or self._of_group[group].client.is_dead:
            self._of_group[group] = self._least_loaded()
        return self._of_group[group]

    def _least_loaded(self) -> RemoteWorker:
        live = [worker for worker in self._ready if not worker.client.is_dead]
        return min(live, key=lambda worker: worker.episodes)

    async def _wait_for_any(self) -> None:
        while all(worker.client.is_dead for worker in self._ready):
            self._became_ready.clear()
            await self._became_ready.wait()

    async def _serve(self, name: str) -> None:
        worker = RemoteWorker(name, self._around)
        await worker.start()
        self._started[name] = worker
        self._around.restarts.report_started([worker.client])
        await worker.wait_until_ready()
        self._ready.append(worker)
        self._became_ready.set()
        try:
            await worker.client.raise_on_death()
        finally:
            self._ready.remove(worker)

    async def _clean_up_after(self, name: str) -> None:
        if name in self._started:  # or it could not be forked
            worker = self._started[name]
            await worker.kill()
            await worker.take_logs()
            del self._started[name]

    def _fail(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_result(error)
