"""What an environment worker hosts: the instances of many episodes."""

import asyncio
import gc
import sys
import threading
from contextlib import AsyncExitStack
from typing import Any, Protocol

import psutil

from freewheel.config.sections.rollout import PlaySettings
from freewheel.envs.loading import load_env
from freewheel.envs.runtime.agent_instance import make_instance
from freewheel.envs.runtime.instance import EnvInstance
from freewheel.envs.runtime.prepared import prepare
from freewheel.envs.runtime.protocol import EnvResult
from freewheel.envs.source_files import pin_sources
from freewheel.envs.tools import Tool
from freewheel.runtime.service import Callback, Service, ServiceType


class EnvApi(Protocol):
    """The calls to an environment's worker. They run side by side."""

    async def request(
        self, episode: int, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> EnvResult[Any] | None:
        """Call a method of `Instance`. An episode's first request makes its instance. None if interrupted."""

    async def interrupt(self, episode: int, seconds: float) -> bool:
        """End what an episode is doing. If that won't stop, return False and report the worker as stuck."""

    async def close(self, episode: int, seconds: float) -> EnvResult[None]: ...

    async def mcp_tools(self) -> dict[str, Tool]: ...

    async def resource_usage(self) -> dict[str, int]:
        """What a leak would make grow."""

    async def shut_down(self) -> None:
        """Leave the environment's `setup`."""


ENV_SERVICE: ServiceType[
    [PlaySettings, list[str], dict[str, bytes], Callback[[int, bool]], Callback[[int]]], EnvApi
] = ServiceType("freewheel.envs.runtime.service:EnvService")


@ENV_SERVICE.implementation
class EnvService(Service, EnvApi):
    """Keeps each episode's running request, so that the controller can interrupt it at a time-out."""

    runs_user_code = True

    def __init__(
        self,
        settings: PlaySettings,
        import_path: list[str],
        sources: dict[str, bytes],
        on_busy: Callback[[int, bool]],
        on_stuck: Callback[[int]],
    ) -> None:
        """`on_busy` hears when an episode's code begins and returns, and `on_stuck` when it won't stop."""
        pin_sources(sources)
        sys.path += [entry for entry in import_path if entry not in sys.path]
        sys.stdout = sys.stderr  # the command's own output may be JSON
        self._settings = settings
        self._on_busy = on_busy
        self._on_stuck = on_stuck
        self._instances: dict[int, EnvInstance] = {}
        self._requests: dict[int, asyncio.Task[Any]] = {}
        self._cleanup = AsyncExitStack()

    async def start(self) -> None:
        env = load_env(self._settings)
        self._prepared = await self._cleanup.enter_async_context(prepare(env, self._settings))

    async def request(
        self, episode: int, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> EnvResult[Any] | None:
        if episode not in self._instances:
            self._instances[episode] = make_instance(
                self._prepared, lambda busy: self._on_busy(episode, busy)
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
        task = self._requests.pop(episode, None)
        if task:
            task.cancel()
            await asyncio.wait([task], timeout=seconds)
        has_stopped = task is None or task.done()
        if has_stopped and episode in self._instances:
            has_stopped = await self._instances[episode].caller.wait_until_idle(seconds)
        if not has_stopped:
            self._on_stuck(episode)
        return has_stopped

    async def close(self, episode: int, seconds: float) -> EnvResult[None]:
        if not self._settings.agent:  # an agent is always running, and closing is what stops it
            await self.interrupt(episode, seconds)
        instance = self._instances.pop(episode, None)
        if instance is None:
            return EnvResult()
        result = await instance.close()
        if instance.caller.is_busy or instance.is_stuck:
            self._on_stuck(episode)
        return result

    async def mcp_tools(self) -> dict[str, Tool]:
        return self._prepared.mcp.tools

    async def resource_usage(self) -> dict[str, int]:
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

    async def shut_down(self) -> None:
        await self._cleanup.aclose()
