"""What a rollout worker hosts: the same runners as the controller has, with environments of its own."""

import asyncio
import copy
import gc
import sys
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from functools import partial

from freewheel.config.sections.rollout import PlaySettings
from freewheel.envs.queries import QueryClient, QueryResult
from freewheel.envs.runtime.faults import EnvFault
from freewheel.envs.source_files import pin_sources
from freewheel.network import raise_open_file_limit
from freewheel.playing.api import (
    GROUP_REWARD_FIELDS,
    ROLLOUT_WORKER,
    Asked,
    Assignment,
    EngineAddress,
    EngineWanted,
    EnvWorkerLost,
    GroupScored,
    NotesUsed,
    Notice,
    Played,
    Restarted,
    RolloutApi,
    RolloutSpec,
    Spawned,
    Totals,
    WriteFailed,
)
from freewheel.playing.turn_logs import TurnLogs
from freewheel.playing.worker.briefs import may_be_penalized, shorten
from freewheel.playing.worker.engines import AssignedEngines
from freewheel.playing.worker.relays import RelayedLogs, RelayedModels, RelayedThrottle
from freewheel.records import POLICY, Episode
from freewheel.redaction import KNOWN
from freewheel.rollout.continuation.log import TurnLog
from freewheel.rollout.group_reward import add_group_reward
from freewheel.rollout.runner import RolloutRunner
from freewheel.rollout.spawning import PromptTooLong
from freewheel.rollout.task_source import TaskSource, TaskSources
from freewheel.runtime.interrupts import YOUNG_OBJECTS
from freewheel.runtime.local import on_this_machine
from freewheel.runtime.service import Callback, Service
from freewheel.runtime.spans import GAP_SECONDS, SpanRecorder
from freewheel.startup.starting_model import ModelInfo
from freewheel.store.continuation.turn_logs import TurnLogFile
from freewheel.store.episode_files.writer import EpisodeWriter
from freewheel.store.episodes import pack_episode, read_from_file
from freewheel.store.folder import RunFolder

TOTALS_SECONDS = 1.0


@ROLLOUT_WORKER.implementation
class RolloutService(Service, RolloutApi):
    """It decides nothing. What to play, on which engine, and what becomes of it, is up to the controller."""

    runs_user_code = True

    def __init__(self, spec: RolloutSpec, writer: int, notify: Callback[[Notice]]) -> None:
        recipe = spec.recipe
        for role in spec.roles.values():
            pin_sources(role.sources)
        sys.path += [entry for entry in spec.import_path if entry not in sys.path]
        KNOWN.add(spec.secrets)
        gc.set_threshold(YOUNG_OBJECTS)
        raise_open_file_limit()  # each engine is a socket
        self._spec = spec
        self._notify = notify
        self._logs = RelayedLogs(notify)
        self._queries = QueryClient(lambda number, query: notify(Asked(number, query)))
        self._task_sources = TaskSources(RelayedModels(recipe, self._queries))
        patience = 2 * max(recipe.engine.timeout, recipe.trainer.timeout)
        self._engines = AssignedEngines(lambda group: notify(EngineWanted(group)), spec.peer_key, patience)
        self._writer = EpisodeWriter(spec.run, writer)
        self._cleanup = AsyncExitStack()
        log_file = TurnLogFile(RunFolder(spec.run).turns_of(writer))
        self._turn_logs = TurnLogs(self._cleanup.enter_context(closing(log_file)), self._logs)
        self._turn_logs.on_error = self._report_failed_log
        self._runners: dict[str, RolloutRunner] = {}
        self._playing: dict[int, asyncio.Task[None]] = {}
        self._spawned: dict[int, list[Episode]] = {}
        self._sent_notes: set[str] = set()
        self._sent_totals = Totals()
        self._cpu_seconds_at_start = 0.0
        self._turns = 0
        """Of the episodes that have ended, with the start of each counted as one."""

    @property
    def costs(self) -> dict[str, float]:
        if not self._turns:
            return {}
        return {"turn_seconds": (time.process_time() - self._cpu_seconds_at_start) / self._turns}

    async def start(self) -> None:
        recipe = self._spec.recipe
        sources = [await self._load(settings) for settings in recipe.source]
        for host in self._task_sources.hosts.values():
            host.logs = self._logs
            host.add_loss_listener(partial(self._report_lost_worker, f"worker of {host.settings.name}"))
        await self._task_sources.start(self._cleanup, partial(on_this_machine, logs=self._logs), trial=False)
        self._runners = ModelInfo.read(self._spec.model, recipe).training_runners(recipe, sources)
        for runner in self._runners.values():
            runner.on_spawn = self._note_spawn
        self._cpu_seconds_at_start = time.process_time()

    async def monitor(self, spans: SpanRecorder) -> None:
        while True:
            before = self._sent_totals
            started = time.thread_time()
            await asyncio.sleep(TOTALS_SECONDS)
            busy = time.thread_time() - started  # its work comes in pieces too small to time one by one
            if busy > GAP_SECONDS:
                now = time.monotonic()
                spans.add("playing", now - busy, now)
            if self._sent_totals is before and self._take_totals() != before:
                self._notify(self._sent_totals)

    async def play(self, assignment: Assignment) -> Played:
        episode = Episode(assignment.task, assignment.id, assignment.source, assignment.group)
        episode.restarts = assignment.restarts
        runner = self._runners[episode.source]
        spawned = self._spawned.setdefault(episode.id, [])
        on_restart = partial(self._notify, Restarted(episode.id))
        log = self._log_for(assignment)
        playing = asyncio.create_task(runner.play(episode, self._engines, on_restart, log=log))
        self._playing[episode.id] = playing
        await asyncio.wait([playing])
        del self._playing[episode.id]
        del self._spawned[episode.id]
        self._turns += 1 + episode.turns
        error = None if playing.cancelled() else playing.exception()
        if isinstance(error, PromptTooLong):
            episode.error = str(error)
        elif error:
            raise error
        if not (episode.source in self._spec.recipe.teachers or may_be_penalized(episode)):
            await self._write(episode, spawned)
        if not playing.cancelled():
            self._turn_logs.delete([episode.id])
        fields = {name: value for name, value in vars(episode).items() if name != "task"}
        return Played(fields, spawned, error is not None, self._agent_tools(), self._take_totals())

    async def cancel(self, episode: int, *, keeps_log: bool) -> None:
        if episode in self._playing:
            self._playing[episode].cancel()
            if not keeps_log:
                self._playing[episode].add_done_callback(lambda _: self._turn_logs.delete([episode]))

    async def score_group(self, episodes: list[Episode]) -> GroupScored:
        runner = self._runners[episodes[0].source]
        group = [self._whole(episode, runner) for episode in episodes]
        fault = None
        try:
            await add_group_reward(runner.task_source, group)
        except EnvFault as raised:
            fault = raised
        fields = [{name: getattr(episode, name) for name in GROUP_REWARD_FIELDS} for episode in group]
        return GroupScored(fields, fault)

    async def assign_engine(self, group: int, engine: EngineAddress) -> None:
        self._engines.assign(group, engine)

    async def forget_assignments(self) -> None:
        self._engines.forget_assignments()

    async def remove_engine(self, number: int) -> None:
        self._engines.remove(number)

    async def answer(self, result: QueryResult) -> None:
        self._queries.receive(result)

    async def stacks(self) -> dict[str, str]:
        stacks: dict[str, str] = {}
        for host in self._task_sources.hosts.values():
            stacks |= await host.stacks()
        return stacks

    async def shut_down(self) -> None:
        self._turn_logs.write()
        await self._cleanup.aclose()

    async def _load(self, settings: PlaySettings) -> TaskSource[PlaySettings]:
        loaded = await self._task_sources.load(settings, with_tasks=False)
        roles = self._spec.roles
        for role, played in loaded.roles.items():
            played.host.rebuilding = roles[role].rebuilding
            played.host.sources = roles[role].sources
            played.host.throttle = RelayedThrottle(role, played.settings, self._queries, self._notify)
        agents = {
            name: replace(agent, known_version=roles[f"{settings.name}/{name}"].reward_version)
            for name, agent in loaded.agents.items()
        }
        return replace(loaded, agents=agents, known_version=roles[settings.name].reward_version)

    def _log_for(self, assignment: Assignment) -> TurnLog | None:
        if not self._runners[assignment.source].task_source.continues_episodes:
            return None
        log = self._turn_logs.log_for(assignment.id, assignment.source)
        if assignment.log:
            log.append(*assignment.log)
        return log

    async def _write(self, root: Episode, spawned: Iterable[Episode]) -> None:
        """If that fails the episode stays whole, and the controller stores it before the run stops."""
        packed, notes = pack_episode(root)
        if not self._sent_notes.issuperset(notes):
            self._sent_notes.update(notes)
            self._notify(NotesUsed(notes))
        try:
            location = await self._writer.write(packed)
        except OSError as error:
            self._notify(WriteFailed(error))
            return
        needs_observations = self._spec.recipe.algorithm.advantage_spec.needs_observations
        shorten([root, *spawned], location, packed.secrets, needs_observations=needs_observations)

    def _whole(self, episode: Episode, runner: RolloutRunner) -> Episode:
        if episode.brief is None:
            return episode
        whole = read_from_file(self._spec.run, episode.brief.location)
        vars(whole).update({name: getattr(episode, name) for name in ("task", *GROUP_REWARD_FIELDS)})
        whole.tools = runner.listed_tools
        return whole

    def _take_totals(self) -> Totals:
        counts = self._engines.counts
        usage = copy.copy(self._task_sources.models.usage.get(POLICY))
        seconds = self._engines.request_seconds
        self._sent_totals = Totals(counts.sampled, counts.prompt, counts.prefilled, seconds, usage)
        return self._sent_totals

    def _agent_tools(self) -> dict[str, list[str]]:
        sources = [runner.task_source for runner in self._runners.values()]
        hosts = {role: played.host for source in sources for role, played in source.roles.items()}
        return {role: list(host.agent_tools) for role, host in hosts.items() if host.agent_tools}

    def _note_spawn(self, episode: Episode) -> None:
        self._spawned[episode.id].append(episode)
        self._notify(Spawned(episode.id, episode.agent))

    def _report_lost_worker(self, name: str, cause: str) -> None:
        self._notify(EnvWorkerLost(name, cause))

    def _report_failed_log(self) -> None:
        try:
            self._turn_logs.raise_if_failed()
        except Exception as error:
            self._notify(WriteFailed(error))
