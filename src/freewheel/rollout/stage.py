"""A source or an evaluation, loaded and ready to play."""

import asyncio
import json
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from freewheel.envs.env import Env
from freewheel.envs.loading import describe_fault, load_env_class
from freewheel.envs.session import EnvFault, Host, Session, set_up
from freewheel.envs.tools import find_tools
from freewheel.errors import InputError
from freewheel.recipe.rollout import EvalSettings, PlaySettings
from freewheel.records import Task
from freewheel.rollout.tasks import load_tasks
from freewheel.rollout.turns import opening
from freewheel.terminal import printable

Settings = TypeVar("Settings", bound=PlaySettings, covariant=True)
Opened = TypeVar("Opened", bound=PlaySettings)
TRIAL_TASKS = 3


@dataclass(frozen=True)
class Stage(Generic[Settings]):
    settings: Settings
    host: Host
    tasks: Sequence[Task]

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """Those that go into the prompt."""
        return [tool.schema for tool in self.host.tools.values()] if self.settings.tool_schemas else []


class Stages:
    """Opens stages, and enters `setup` once for all that share an environment and its options."""

    def __init__(self, cleanup: AsyncExitStack, *, trial: bool) -> None:
        self._cleanup, self._trial = cleanup, trial
        self._shared: dict[str, Any] = {}

    async def open(self, settings: Opened) -> Stage[Opened]:
        is_eval = isinstance(settings, EvalSettings)
        try:
            env = load_env_class(settings.env)
            tools = find_tools(env)
            tasks = await load_tasks(
                settings, env, settings.max_tasks if isinstance(settings, EvalSettings) else None
            )
            key = json.dumps([settings.env, settings.options], sort_keys=True, default=str)
            if key not in self._shared:
                self._shared[key] = await self._set_up(env, settings.options)
            host = Host(env, tools, settings.options, self._shared[key], settings.tool_timeout)
            stage = Stage(settings, host, tasks)
            if self._trial:
                await _try_reset(stage)
        except InputError as error:
            raise InputError(f"{'eval' if is_eval else 'source'}.{settings.name}: {error}") from None
        return stage

    async def _set_up(self, env: type[Env], options: dict[str, Any]) -> Any:
        entered = AsyncExitStack()

        async def tear_down() -> None:
            # Never told of the run's errors, so it can neither swallow one nor skip its clean-up.
            try:
                await entered.aclose()
            except Exception as error:
                logging.getLogger("freewheel").warning(
                    printable(f"{env.__name__}.setup failed on leaving: {describe_fault(error)}")
                )

        try:
            shared = await entered.enter_async_context(set_up(env, options))
        except Exception as error:
            raise InputError(f"{env.__name__}.setup failed: {describe_fault(error)}") from None
        self._cleanup.push_async_callback(tear_down)
        return shared


async def _try_reset(stage: Stage[PlaySettings]) -> None:
    """One bad task doesn't make a broken environment, so it takes several failures to refuse one."""
    faults = []
    for task in stage.tasks[:TRIAL_TASKS]:
        try:
            async with asyncio.timeout(stage.settings.episode_timeout), Session(stage.host) as session:
                await opening(session, task)
        except (EnvFault, TimeoutError) as fault:
            faults.append(str(fault) or "reset did not return within episode_timeout")
        else:
            return
    raise InputError(f"{stage.host.env.__name__} can't start an episode: {faults[0]}")
