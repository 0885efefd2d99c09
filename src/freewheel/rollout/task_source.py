"""A source or an evaluation, loaded and ready to play."""

import hashlib
import json
import os
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import methodcaller
from pathlib import Path
from typing import Any, Generic, TypeVar

from freewheel.assistants.second_models import SecondModels
from freewheel.config.paths import PATH_OPTIONS
from freewheel.config.sections.rollout import EvalSettings, PlaySettings, RootSettings, SubAgentSettings
from freewheel.config.sharing import Location, map_values
from freewheel.envs.env import Env
from freewheel.envs.loading import describe_fault, load_env
from freewheel.envs.optional_hooks import defines_hook
from freewheel.envs.runtime.faults import EnvFault
from freewheel.envs.runtime.host import EnvHost
from freewheel.envs.runtime.session import Session
from freewheel.envs.runtime.worker_link import ISOLATING_SUSPICION, SuspectedCrash, WorkerLost
from freewheel.errors import InputError
from freewheel.records import Episode, Task
from freewheel.redaction import without_credentials
from freewheel.rewards.solved import SolvedRule
from freewheel.rollout.breakdown import check_columns
from freewheel.rollout.context import check_one_policy
from freewheel.rollout.continuation.log import TurnLog
from freewheel.rollout.continuation.recorder import TurnRecorder
from freewheel.rollout.env_code import EnvCode
from freewheel.rollout.tasks import load_tasks
from freewheel.runtime.local import on_this_machine
from freewheel.runtime.protocol import OpenRuntime

Settings = TypeVar("Settings", bound=PlaySettings, covariant=True)
Loaded = TypeVar("Loaded", bound=PlaySettings)
TRIAL_TASKS = 3
TOOL_KEYS = {key for key in PlaySettings.model_fields if key.startswith("tool_")} - {"tool_schemas"}
HOST_KEYS = {
    "env",
    "agent",
    "variables",
    "gateway_host",
    "gateway_ignores",
    "mcp",
    "options",
    "sandbox",
    *TOOL_KEYS,
}
"""The settings that a host reads, beside the judges that its episodes call."""


@dataclass(frozen=True)
class TaskSource(Generic[Settings]):
    """A `[[source]]` or an `[[eval]]` of the recipe: its tasks, and the host of its environment."""

    settings: Settings
    host: EnvHost
    tasks: Sequence[Task]
    earlier_versions: Mapping[str, str] = field(default_factory=dict)
    """What a stored run calls the versions that an earlier release hashed in another way."""
    models: SecondModels = field(default_factory=SecondModels)
    agents: "Mapping[str, TaskSource[SubAgentSettings]]" = field(default_factory=dict)
    """Its sub-agents, which have no tasks of their own."""
    root_settings: RootSettings | None = None
    """For a sub-agent that `check` plays by itself: those of its source, which limit what it spawns."""
    known_version: str = ""
    """In a rollout worker, the controller's `reward_version`. The files behind it may be on no other node."""

    @property
    def roles(self) -> "dict[str, TaskSource[PlaySettings]]":
        """Itself and its sub-agents, each under the `Episode.role` of its episodes."""
        name = self.settings.name
        return {name: self, **{f"{name}/{agent}": played for agent, played in self.agents.items()}}

    @cached_property
    def solved_rule(self) -> SolvedRule:
        """For the attempts that it plays, from which the rule learns what counts as solved."""
        return SolvedRule(self.settings)

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """The tool schemas that go into the prompt."""
        return [tool.schema for tool in self.host.tools.values()] if self.settings.tool_schemas else []

    @property
    def continues_episodes(self) -> bool:
        return self.settings.continue_episodes and self.host.rebuilding is not None

    @property
    def code(self) -> EnvCode:
        return EnvCode.of(self.host.env, self.host.sources)

    @property
    def reward_version(self) -> str:
        """A hash of all that decides a score: the environment's code and options, the weights, the models."""
        return self.known_version or self.earlier_versions.get(self.own_version, self.own_version)

    @cached_property
    def own_version(self) -> str:
        """A hash of the reward that doesn't depend on where the project's files are, or on API keys."""
        return self.version_before_move({})

    def version_before_move(self, old_paths: Mapping[str, str]) -> str:
        """What `own_version` was, since it hashes a path in a user's own options as text."""
        path_options = PATH_OPTIONS.get(self.settings.env, ())

        def portable(location: Location, value: Any) -> Any:
            if not isinstance(value, str):
                return value
            if location[0] == "options":
                is_by_content = location[1] in path_options
            else:
                is_by_content = not os.path.isdir(value)
            hashed = _by_content(value) if is_by_content else value
            return old_paths.get(value, value) if hashed == value else hashed

        return self._hash(
            self.code.hashes(), lambda settings: without_credentials(map_values(settings, portable))
        )

    def version_at(self, old_paths: Mapping[str, str]) -> str:
        """The version that the first release gave it, which took in its files' paths and its keys."""

        def as_it_was(_: Location, value: Any) -> Any:
            if not isinstance(value, str):
                return value
            if value in old_paths:
                return old_paths[value]
            file = _file_of(value)
            return old_paths.get(file, file) + value.removeprefix(file)

        return self._hash(self.code.first_release_hashes(), lambda settings: map_values(settings, as_it_was))

    def _hash(self, code: list[str], normalise: Callable[[dict[str, Any]], Any]) -> str:
        reward = self.settings.reward
        judge = reward.judge and [reward.judge.model, reward.judge.rubric]
        options = normalise({"options": self.settings.options})["options"]
        parts = [code, options, reward.weights, judge]
        if reward.rank_judge:
            parts.append(reward.rank_judge.model_dump(include={"model", "rubric", "reference"}))
        if self.models.identities:
            parts.append(self.models.identities)
        if isinstance(self.settings.agent, list) or self.settings.mcp or ":" in self.host.env.__name__:
            # Code that has no file here.
            parts.append(normalise(self.settings.model_dump(include={"env", "agent", "mcp"})))
        for name, agent in sorted(self.agents.items()):
            parts.append([name, agent.own_version, agent.settings.trained, agent.settings.played_by])
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:12]

    def resources(self) -> list[str]:
        """The files or documents that the environment says its episodes can touch."""
        try:
            return [str(name) for name in self.host.env.resources(dict(self.settings.options))]
        except Exception as error:
            where = f"{self.settings.key}: {self.host.env.__name__}.resources"
            raise InputError(f"{where} failed: {describe_fault(error)}") from None

    async def play(
        self,
        episode: Episode,
        work: Callable[[Session], Awaitable[float | None]],
        on_restart: Callable[[], None] = lambda: None,
        log: TurnLog | None = None,
    ) -> None:
        """`work` fills in the episode and returns its reward, which stands once `close` has succeeded.

        After a lost worker it gets a blank episode, and a `log` that is empty unless it can go on from that.
        """
        starts = 0

        async def start(session: Session) -> float | None:
            nonlocal starts
            continues = log is not None and log.can_continue(self.host.rebuilding)
            if log and not continues:
                log.clear()
            if starts:
                blank = episode.blank()
                blank.restarts = episode.restarts + (not continues)
                blank.continued = episode.continued if continues else []
                vars(episode).update(vars(blank))
            if starts and not continues:
                on_restart()
            starts += 1
            try:
                return await work(session)
            except SuspectedCrash:
                if log is None or not log.can_continue(self.host.rebuilding):
                    raise
                # Its turns are worth one more try, in a worker where it can harm no other episode.
                raise WorkerLost(ISOLATING_SUSPICION) from None

        try:
            episode.reward = await self.host.play(start, self.settings.episode_timeout)
        except EnvFault as fault:
            episode.traceback = fault.traceback
            episode.second_model_failed = fault.second_model_failed
            raise
        finally:
            if episode.traceback:
                self.keep_traceback(episode, episode.traceback)
        episode.reward_version = self.reward_version

    def recorder(
        self, log: TurnLog | None, session: Session, episode: Episode, conditions: str = ""
    ) -> TurnRecorder | None:
        if log is None:
            return None
        keep_traceback = partial(self.keep_traceback, episode)
        return TurnRecorder(log, self.host.rebuilding, session, episode, conditions, keep_traceback)

    def keep_traceback(self, episode: Episode, traceback: str) -> None:
        if self.host.logs:
            label = f"{self.settings.key}, episode {episode.id}, task {episode.task.id}"
            self.host.logs.keep_traceback(label, traceback)


class TaskSources:
    """Loads task sources, and later starts their hosts. Those whose hosts would be the same share one."""

    def __init__(self, models: SecondModels | None = None) -> None:
        """`models` has the recipe's `[models]`, if it has any."""
        self.models = models or SecondModels()
        self.hosts: dict[str, EnvHost] = {}
        self._earlier_versions: dict[str, str] = {}
        self._task_sources: list[TaskSource[PlaySettings]] = []

    async def load(self, settings: Loaded, *, with_tasks: bool = True) -> TaskSource[Loaded]:
        with _errors_under_key(settings):
            env = load_env(settings)
            check_one_policy(env, settings)
            if settings.tool_workers and any(
                str(name).startswith("__main__:") for name in (settings.env, settings.agent)
            ):
                raise InputError("a worker can't import __main__. Name the file, or set tools.workers = 0.")
            key = _host_key(settings)
            if key not in self.hosts:
                self.hosts[key] = EnvHost(env, settings)
            host = self.hosts[key]
            limit = settings.max_tasks if isinstance(settings, EvalSettings) else None
            tasks = await load_tasks(settings, env, limit) if with_tasks else []
            if with_tasks and isinstance(settings, EvalSettings):
                check_columns(settings.by, tasks)
            if isinstance(settings, SubAgentSettings) and settings.trained:
                _refuse_group_reward(env, settings)
        sub_agents = settings.agents if isinstance(settings, RootSettings) else {}
        agents = {name: await self.load(agent, with_tasks=False) for name, agent in sub_agents.items()}
        task_source = TaskSource(settings, host, tasks, self._earlier_versions, self.models, agents)
        self._task_sources.append(task_source)
        return task_source

    def add_earlier_versions(self, versions: Mapping[str, str]) -> None:
        """The versions also apply to the task sources that are loaded already."""
        self._earlier_versions.update(versions)

    async def start(
        self, cleanup: AsyncExitStack, open_runtime: OpenRuntime = on_this_machine, *, trial: bool
    ) -> None:
        for host in self.hosts.values():
            self.models.attach(host)
        for task_source in self._task_sources:  # those that share a host may differ in their ranking judge
            self.models.add_judges(task_source.settings)
        await cleanup.enter_async_context(self.models.running(open_runtime))
        for host in self.hosts.values():
            with _errors_under_key(host.settings):
                await cleanup.enter_async_context(host.running(open_runtime))
        if not trial:
            return
        for task_source in self._task_sources:
            with _errors_under_key(task_source.settings):
                await _try_reset(task_source)


def _refuse_group_reward(env: type[Env], settings: SubAgentSettings) -> None:
    problem = "which only a source's episodes get"
    if settings.reward.rank_judge:
        raise InputError(
            f"it has a reward.rank_judge, {problem}. "
            "Give the sub-agent a table `reward` without one, or set trained = false."
        )
    if defines_hook(env, "group_reward"):
        raise InputError(
            f"{env.__name__} has a group_reward, {problem}. "
            "Give the sub-agent a class without one, or set trained = false."
        )


def _host_key(settings: PlaySettings) -> str:
    parts = [settings.model_dump(include=HOST_KEYS), settings.reward.judge, settings.reward.audit_judge]
    return json.dumps(parts, sort_keys=True, default=str)


def _file_of(setting: str) -> str:
    """The file of a `file.py:Class`. Any other text is returned as it is."""
    file = setting.rpartition(":")[0]
    return file if file.endswith(".py") else setting


def _by_content(path: str) -> Any:
    """What stands for a file or a folder of the project, wherever that is."""
    if not (os.path.isabs(path) and os.path.exists(_file_of(path))):
        return path
    if os.path.isdir(path):
        files = (file for file in Path(path).rglob("[!.]*") if file.is_file())
        return {str(file.relative_to(path)): _by_content(str(file)) for file in files}
    if not os.path.isfile(path):
        return os.path.basename(path)
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _errors_under_key(settings: PlaySettings) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{settings.key}: {error}") from None


async def _try_reset(task_source: TaskSource[PlaySettings]) -> None:
    """One bad task doesn't make a broken environment, so it takes several failures to refuse one."""
    # A `reset` that spawns takes a player, which only the check before training has.
    if task_source.agents or not task_source.tasks:
        return
    faults = []
    for task in task_source.tasks[:TRIAL_TASKS]:
        try:
            reset = methodcaller("reset", Episode(task))
            await task_source.host.play(reset, task_source.settings.episode_timeout)
        except EnvFault as fault:
            faults.append(fault)
        else:
            return
    raise InputError(
        f"{task_source.host.env.__name__} can't start an episode: {faults[0]}. "
        "For the traceback, run `freewheel play` with --human."
    )
