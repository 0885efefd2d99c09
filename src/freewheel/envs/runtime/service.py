"""What an environment worker hosts: the instances of many episodes."""

import asyncio
import gc
import sys
import threading
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

import psutil

from freewheel.config.sections.rollout import PlaySettings
from freewheel.envs.loading import load_env
from freewheel.envs.runtime.agent_instance import make_instance
from freewheel.envs.runtime.instance import EnvInstance
from freewheel.envs.runtime.prepared import prepare
from freewheel.envs.runtime.protocol import EnvResult
from freewheel.envs.source_files import pin_sources
from freewheel.envs.tools import Tool

ENTERED, LEFT, STUCK = range(3)
"""Notices about an episode: its code began to run, returned, or would not stop."""


class EnvService:
    def __init__(self, notify: Callable[[tuple[int, int]], None]) -> None:
        self._notify = notify
        self._instances: dict[int, EnvInstance] = {}
        self._requests: dict[int, asyncio.Task[Any]] = {}
        self._cleanup = AsyncExitStack()

    async def start(self, settings: PlaySettings, import_path: list[str], sources: dict[str, bytes]) -> None:
        pin_sources(sources)
        sys.path += [entry for entry in import_path if entry not in sys.path]
        sys.stdout = sys.stderr  # the command's own output may be JSON
        env = load_env(settings)
        self._prepared = await self._cleanup.enter_async_context(prepare(env, settings))

    async def request(
        self, episode: int, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> EnvResult[Any] | None:
        if episode not in self._instances:
            self._instances[episode] = make_instance(
                self._prepared, lambda busy: self._notify((ENTERED if busy else LEFT, episode))
            )
        task = asyncio.current_task()
        assert task is not None
        self._requests[episode] = task
        try:
            return await self._instances[episode].dispatch(method, args, kwargs)
        except asyncio.CancelledError:
            return None  # nobody is waiting for it
        finally:
            if self._requests.get(episode) is task:
                del self._requests[episode]

    async def interrupt(self, episode: int, seconds: float) -> bool:
        """End what an episode is doing, or report that it can't be ended, which costs the worker its life."""
        if task := self._requests.pop(episode, None):
            task.cancel()
            await asyncio.wait([task], timeout=seconds)
        instance = self._instances.get(episode)
        stopped = (not task or task.done()) and (
            not instance or await instance.caller.wait_until_idle(seconds)
        )
        if not stopped:
            self._notify((STUCK, episode))
        return stopped

    async def close(self, episode: int, seconds: float) -> EnvResult[None]:
        if not self._prepared.settings.agent:  # an agent is always running, and closing is what stops it
            await self.interrupt(episode, seconds)
        if (instance := self._instances.pop(episode, None)) is None:
            return EnvResult()
        answer = await instance.close()
        if instance.caller.is_busy or instance.is_stuck:
            self._notify((STUCK, episode))
        return answer

    async def mcp_tools(self) -> dict[str, Tool]:
        return self._prepared.mcp.tools

    async def vitals(self) -> dict[str, int]:
        """What a leak would make grow."""
        gc.collect()
        await asyncio.sleep(0.05)  # for the threads of episodes that have just ended
        process = psutil.Process()
        return {
            "open files": process.num_fds(),
            "threads": threading.active_count(),
            "child processes": len(process.children(recursive=True)),
            "tasks": len(asyncio.all_tasks()),
            "bytes of memory": process.memory_info().rss,
        }

    async def leave(self) -> None:
        await self._cleanup.aclose()
