"""The tool runtime: one episode's environment, with its faults told apart from the model's mistakes."""

import asyncio
import copy
import inspect
import json
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from freewheel.envs.caller import Caller
from freewheel.envs.env import Env, ToolError, Unscored
from freewheel.envs.loading import describe_fault, overrides
from freewheel.envs.tools import Tool
from freewheel.records import Episode, Task, ToolCall

FINAL_PART = "reward"
"""The name of the part when `reward` returns a bare number."""
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=lambda part: to_jsonable_python(part, fallback=str))


class EnvFault(Exception):
    """The environment, not the model, went wrong. The episode fails and is never scored."""


@dataclass(frozen=True)
class Host:
    """An environment class that has been set up and can start sessions."""

    env: type[Env]
    tools: dict[str, Tool]
    options: dict[str, Any]
    shared: Any
    tool_timeout: float


@asynccontextmanager
async def set_up(env: type[Env], options: dict[str, Any]) -> AsyncIterator[Any]:
    """Enter `env.setup`, which may be a generator or a context manager, plain or `async`."""
    manager = env.setup(copy.deepcopy(options))
    if inspect.isawaitable(manager):
        manager = await manager
    if inspect.isgenerator(manager):
        generator = manager
        manager = contextmanager(lambda: generator)()
    elif inspect.isasyncgen(manager):
        stream = manager
        manager = asynccontextmanager(lambda: stream)()
    if hasattr(manager, "__aenter__"):
        async with manager as shared:
            yield shared
    else:
        with manager as shared:
            yield shared


class Session:
    """Use it with `async with`, so that the environment's `close` always runs."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._caller = Caller()
        self._env: Env

    async def __aenter__(self) -> "Session":
        try:
            self._env = Env.__new__(self._host.env)
            vars(self._env).update(options=copy.deepcopy(self._host.options), shared=self._host.shared)
        except TypeError as error:
            raise self._fault(f"making {self._host.env.__name__}", error) from None
        try:
            if overrides(self._host.env, "__init__"):
                await self._hook("__init__")
        except BaseException:
            self._caller.release()
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        closing = asyncio.ensure_future(self._close())
        try:
            await asyncio.shield(closing)
        except asyncio.CancelledError:
            await asyncio.gather(closing, return_exceptions=True)
            raise
        except EnvFault:
            if kind is None:  # otherwise the first fault is the one to report
                raise

    @property
    def finished(self) -> bool:
        return self._env._finished

    @property
    def ends_without_valid_call(self) -> bool:
        return self._env.ends_without_valid_call

    async def reset(self, task: Task) -> Any:
        # A copy, since a group's episodes share their task.
        return await self._hook("reset", copy.deepcopy(task))

    async def respond(self, text: str) -> Any:
        return await self._hook("respond", text) if overrides(self._host.env, "respond") else None

    async def call(self, call: ToolCall) -> None:
        """Run a parsed call and fill in its result."""
        tool = self._host.tools.get(call.name)
        try:
            if tool is None:
                raise ValueError(
                    f"there is no such tool. The tools are: {', '.join(self._host.tools) or 'none'}"
                )
            arguments = tool.check(call.arguments)
        except ValueError as mistake:
            call.result, call.valid, call.error = f"Error: bad call to {call.name}: {mistake}.", False, True
            return
        limit = asyncio.timeout(seconds := tool.mark.timeout or self._host.tool_timeout)
        started = time.monotonic()
        try:
            async with limit:
                call.result = _as_text(await self._caller.call(getattr(self._env, tool.method), **arguments))
        except ToolError as error:
            call.result, call.error = _as_text(f"Error: {error}"), True
        except Exception as error:
            if limit.expired():
                self._caller.release()  # its thread may never come back
                raise EnvFault(f"the tool {call.name} took over {seconds:g} s") from None
            raise self._fault(f"the tool {call.name}", error) from None
        finally:
            call.seconds = time.monotonic() - started

    def take_credits(self) -> list[tuple[str, float]]:
        """What `add_reward` has been given since the last time."""
        credits = self._env._credits.copy()
        self._env._credits.clear()
        return [(str(name), _finite("add_reward", name, value)) for name, value in credits]

    async def reward(self, episode: Episode) -> list[tuple[str, float]]:
        self.copy_notes(episode)
        score = await self._hook("reward", episode)
        self.copy_notes(episode)
        parts = score if isinstance(score, Mapping) else {FINAL_PART: score}
        return self.take_credits() + [
            (str(name), _finite("reward", name, value)) for name, value in parts.items()
        ]

    def copy_notes(self, episode: Episode) -> None:
        episode.info, episode.touched = self._env.info, self._env._touched

    def demonstration(self, task: Task) -> Callable[[Any], Any]:
        """An async function that takes the last result and gives the next scripted turn, or None."""
        script: Any = None

        def send(result: Any) -> Any:
            try:
                return script.send(result)
            except StopIteration:
                return None

        async def next_turn(result: Any) -> Any:
            nonlocal script
            try:
                if script is None:
                    script = self._env.demonstrate(copy.deepcopy(task))
                if inspect.isasyncgen(script):
                    return await script.asend(result)
                # A script beside plain hooks may use what they hold, so it runs on their thread.
                return await self._caller.call(send, result) if self._caller.has_thread else send(result)
            except StopAsyncIteration:
                return None
            except Exception as error:
                raise self._fault("demonstrate", error) from None

        return next_turn

    async def _close(self) -> None:
        try:
            if overrides(self._host.env, "close"):
                # What a cancelled call is still opening can only be closed once that call has returned.
                await self._caller.settle(self._host.tool_timeout)
                async with asyncio.timeout(self._host.tool_timeout):
                    await self._hook("close")
        except TimeoutError:
            raise EnvFault(f"close took over {self._host.tool_timeout:g} s") from None
        finally:
            self._caller.release()

    async def _hook(self, name: str, *args: Any) -> Any:
        if not callable(method := getattr(self._env, name)):
            raise EnvFault(f"the attribute self.{name} hides the method {name}. Rename the attribute")
        try:
            return await self._caller.call(method, *args)
        except Exception as error:
            raise self._fault(name, error) from None

    @staticmethod
    def _fault(where: str, error: Exception) -> EnvFault:
        if isinstance(error, Unscored):
            return EnvFault(f"unscored: {error}")
        return EnvFault(f"{where} raised {describe_fault(error)}")


def _as_text(result: Any) -> str:
    if not isinstance(result, str):
        result = _ENCODER.encode(result)
    # Half of a surrogate pair, as from a file name in an unknown encoding, can't be tokenised.
    return str(result.encode(errors="replace").decode())


def _finite(hook: str, name: str, value: Any) -> float:
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):  # as from an array of several
        if not isinstance(value, str | bytes) and math.isfinite(number := float(value)):
            return number
    raise EnvFault(f"{hook} gave {value!r:.60} for '{name}', which is no finite number")
