"""A source or an evaluation, loaded and ready to play."""

import hashlib
import json
import os
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from freewheel.config.paths import PATH_OPTIONS
from freewheel.config.sections.rollout import EvalSettings, PlaySettings
from freewheel.config.sharing import Location, map_values
from freewheel.envs.loading import describe_fault, load_env
from freewheel.envs.runtime.faults import EnvFault
from freewheel.envs.runtime.host import EnvHost
from freewheel.envs.runtime.session import Session
from freewheel.errors import InputError
from freewheel.records import Episode, Task
from freewheel.redaction import without_credentials
from freewheel.rollout.breakdown import check_columns
from freewheel.rollout.env_code import EnvCode
from freewheel.rollout.tasks import load_tasks
from freewheel.runtime.local import on_this_machine
from freewheel.runtime.protocol import OpenRuntime

Settings = TypeVar("Settings", bound=PlaySettings, covariant=True)
Loaded = TypeVar("Loaded", bound=PlaySettings)
TRIAL_TASKS = 3
TOOL_KEYS = {key for key in PlaySettings.model_fields if key.startswith("tool_")} - {"tool_schemas"}
HOST_KEYS = {"env", "agent", "variables", "gateway_host", "gateway_ignores", "mcp", "options", *TOOL_KEYS}
"""The settings that a host reads, beside the judges."""


@dataclass(frozen=True)
class TaskSource(Generic[Settings]):
    """A `[[source]]` or an `[[eval]]` of the recipe: its tasks, and the host of its environment."""

    settings: Settings
    host: EnvHost
    tasks: Sequence[Task]
    earlier_versions: Mapping[str, str] = field(default_factory=dict)
    """What a stored run calls the versions that an earlier release hashed in another way."""

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """The tool schemas that go into the prompt."""
        return [tool.schema for tool in self.host.tools.values()] if self.settings.tool_schemas else []

    @property
    def code(self) -> EnvCode:
        return EnvCode.of(self.host.env, self.host.sources)

    @property
    def reward_version(self) -> str:
        """A hash of all that decides a score: the environment's code and options, the weights, the judge."""
        return self.earlier_versions.get(self.own_version, self.own_version)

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
        if isinstance(self.settings.agent, list) or self.settings.mcp or ":" in self.host.env.__name__:
            # Code that has no file here.
            parts.append(normalise(self.settings.model_dump(include={"env", "agent", "mcp"})))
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
    ) -> None:
        """`work` fills in the episode and returns its reward, which stands once `close` has succeeded."""
        starts = 0

        async def start(session: Session) -> float | None:
            nonlocal starts
            if starts:  # its worker was lost
                blank = Episode(episode.task, episode.id, episode.source, episode.group, restarts=starts)
                vars(episode).update(vars(blank))
                on_restart()
            starts += 1
            return await work(session)

        try:
            episode.reward = await self.host.play(start, self.settings.episode_timeout)
        except EnvFault as fault:
            episode.traceback = fault.traceback
            raise
        finally:
            if self.host.logs and episode.traceback:
                label = f"{self.settings.key}, episode {episode.id}, task {episode.task.id}"
                self.host.logs.keep_traceback(label, episode.traceback)
        episode.reward_version = self.reward_version


class TaskSources:
    """Loads task sources, and later starts their hosts. Those whose hosts would be the same share one."""

    def __init__(self) -> None:
        self.hosts: dict[str, EnvHost] = {}
        self._earlier_versions: dict[str, str] = {}
        self._task_sources: list[TaskSource[PlaySettings]] = []

    async def load(self, settings: Loaded, *, with_tasks: bool = True) -> TaskSource[Loaded]:
        with _errors_under_key(settings):
            env = load_env(settings)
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
            task_source = TaskSource(settings, host, tasks, self._earlier_versions)
            if with_tasks and isinstance(settings, EvalSettings):
                check_columns(settings.by, task_source.tasks)
        self._task_sources.append(task_source)
        return task_source

    def add_earlier_versions(self, versions: Mapping[str, str]) -> None:
        """The versions also apply to the task sources that are loaded already."""
        self._earlier_versions.update(versions)

    async def start(
        self, cleanup: AsyncExitStack, open_runtime: OpenRuntime = on_this_machine, *, trial: bool
    ) -> None:
        for host in self.hosts.values():
            with _errors_under_key(host.settings):
                await cleanup.enter_async_context(host.running(open_runtime))
        if not trial:
            return
        for task_source in self._task_sources:
            with _errors_under_key(task_source.settings):
                await _try_reset(task_source)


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
    faults = []
    for task in task_source.tasks[:TRIAL_TASKS]:
        try:
            await first_messages(task_source, task)
        except EnvFault as fault:
            faults.append(fault)
        else:
            return
    raise InputError(
        f"{task_source.host.env.__name__} can't start an episode: {faults[0]}. "
        "For the traceback, run `freewheel play` with --human."
    )


async def first_messages(task_source: TaskSource[PlaySettings], task: Task) -> list[dict[str, Any]]:
    return await task_source.host.play(
        lambda session: session.reset(Episode(task)), task_source.settings.episode_timeout
    )
