"""One episode's environment object, wherever it lives. Its faults are told from the model's mistakes."""

import asyncio
import copy
import inspect
import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, TypeAlias

from pydantic_core import to_jsonable_python

from freewheel.chat.hermes import format_call
from freewheel.chat.messages import as_messages
from freewheel.envs.added_tools import EpisodeTool, build_tool
from freewheel.envs.env import Env, ToolError
from freewheel.envs.loading import overrides
from freewheel.envs.runtime.caller import Caller
from freewheel.envs.runtime.faults import EnvFault, as_fault
from freewheel.envs.runtime.prepared import PreparedEnv
from freewheel.envs.tools import Tool
from freewheel.errors import Unscored
from freewheel.jsonable import as_json
from freewheel.records import FINAL_PART, Episode, Exceeded, Message, ProposedTask, Task

Parts: TypeAlias = list[tuple[str, float]]
Outcome: TypeAlias = Literal["done", "refused", "invalid"]
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=lambda part: to_jsonable_python(part, fallback=str))


@dataclass
class EnvResult:
    """What a request gave, and what the environment noted meanwhile. It holds only plain data."""

    value: Any = None
    fault: str | None = None
    exceeded: Exceeded | None = None
    finished: bool = False
    finishes_after_turn: bool = False
    tools: list[Tool] = field(default_factory=list)
    """Those that `add_tool` has been given."""
    credits: Parts = field(default_factory=list)
    touched: list[str] = field(default_factory=list)
    proposed_tasks: list[ProposedTask] = field(default_factory=list)
    info: Any = None
    """Sent only when the episode may be over, since it can be large."""


class Instance:
    def __init__(self, prepared: PreparedEnv, on_busy: Callable[[bool], None]) -> None:
        self._prepared, self.caller = prepared, Caller(on_busy)
        self._env: Env
        self._made = self._restored = False
        self._touches_sent = 0
        self._script: Any = None
        self._added: dict[str, EpisodeTool] = {}
        self._mcp = prepared.mcp.for_episode()
        self.is_stuck = False
        """Whether it has left code running that would not stop."""

    async def answer(self, request: str, *args: Any) -> EnvResult:
        answer = EnvResult()
        try:
            if not self._made and request != "close":
                await self._make()
            answer.value = await getattr(self, f"_{request}")(*args)
            if self._made:
                credits, self._env._credits = self._env._credits, []
                answer.credits = [(str(name), _finite("add_reward", name, value)) for name, value in credits]
                answer.tools = self._take_new_tools()
        except EnvFault as fault:
            answer.fault = str(fault)
            answer.exceeded = fault.exceeded
        if self._made:
            answer.finished, answer.touched = self._env._finished, self._env._touched[self._touches_sent :]
            answer.finishes_after_turn = self._env._finishes_after_turn
            self._touches_sent += len(answer.touched)
            answer.proposed_tasks, self._env._proposed_tasks = self._env._proposed_tasks, []
            if answer.fault or request in ("reward", "close"):
                answer.info = as_json(self._env.info)
        return answer

    def _take_new_tools(self) -> list[Tool]:
        requests = self._env._tools_to_add
        self._env._tools_to_add = []
        new = []
        for function, schema in requests:
            try:
                added = build_tool(function, schema)
            except ValueError as error:
                raise EnvFault(f"add_tool: {error}") from None
            name = added.tool.mark.name
            # The same tool may come again, as when the model repeats the call that adds it.
            differs = name in self._added and self._added[name].tool != added.tool
            if differs or name in self._prepared.tools or name in self._prepared.mcp.tools:
                raise EnvFault(f"add_tool: the episode already has another tool named '{name}'. Rename one")
            if name not in self._added:
                new.append(added.tool)
            self._added[name] = added
        return new

    async def _make(self) -> None:
        prepared = self._prepared
        try:
            self._env = Env.__new__(prepared.env)
        except TypeError as error:
            raise as_fault(f"making {prepared.env.__name__}", error) from None
        options = copy.deepcopy(prepared.settings.options)
        vars(self._env).update(options=options, shared=prepared.shared, _judge=prepared.judge)
        if prepared.settings.mcp:
            self._env._mcp = self._mcp
            try:
                await self._mcp.open()
            except RuntimeError as error:
                raise EnvFault(str(error)) from None
        if overrides(prepared.env, "__init__"):
            await self._hook("__init__")
        self._made = True

    async def _reset(self, task: Task) -> list[Message]:
        # A copy, since a group's episodes share their task.
        return _messages_from("reset", await self._hook("reset", copy.deepcopy(task)))

    async def _respond(self, text: str) -> list[Message]:
        response = await self._hook("respond", text)
        return [] if response is None else _messages_from("respond", response)

    async def _call(self, name: str, arguments: dict[str, Any]) -> tuple[str, Outcome]:
        tool, limit = self._prepared.tools.get(name), self._prepared.settings.tool_max_output
        try:
            if tool:
                call = partial(getattr(self._env, tool.method), **tool.check(arguments))
            elif name in self._added:
                call = partial(self._added[name].function, **self._added[name].check(arguments))
            else:
                call = partial(self._mcp.call, name, self._prepared.mcp.check(name, arguments))
        except ValueError as mistake:
            return _as_text(f"Error: bad call to {name}: {mistake}.", limit), "invalid"
        except Exception as error:  # from a validator of the user's own
            raise as_fault(f"checking the arguments of {name}", error) from None
        try:
            return _as_text(await self.caller.call(call), limit), "done"
        except ToolError as error:
            return _as_text(f"Error: {error}", limit), "refused"
        except BaseException as error:
            self._env._credits, self._env._proposed_tasks = (
                [],
                [],
            )  # or a retry would be paid for this attempt too
            self._env._tools_to_add = []
            if isinstance(error, Exception):
                raise as_fault(f"the tool {name}", error) from None
            raise

    async def _restore(self, info: dict[str, Any], touched: list[str]) -> None:
        self._env.info, self._env._touched, self._touches_sent = info, touched, len(touched)
        self._restored = True  # it is never reset, so it has nothing to close

    async def _reward(self, episode: Episode) -> Parts:
        episode.info, episode.touched = self._env.info, self._env._touched
        return as_parts("reward", await self._hook("reward", episode))

    async def _note_attempts(self, attempts: list[dict[str, Any]]) -> None:
        self._env.info["attempts"] = attempts

    async def _audit(self, episode: Episode) -> float:
        judge, settings = self._prepared.audit_judge, self._prepared.settings.reward.audit_judge
        if judge is None or settings is None:
            # It gets copies, so that nothing it does reaches what is stored or trained on.
            episode = copy.deepcopy(replace(episode, info=as_json(self._env.info)))
            return _finite("audit", "audit", await self._hook("audit", episode))
        try:
            return (
                await judge.assess(episode, settings.reference and episode.task[settings.reference])
            ).score
        except (Unscored, KeyError) as error:
            raise as_fault("the audit's judge", error) from None

    async def _demonstrate(self, task: Task, result: Any) -> str | None:
        """The text of the next scripted turn, given the last one's result."""

        def send() -> Any:
            with suppress(StopIteration):
                return self._script.send(result)

        try:
            self._script = self._script or self._env.demonstrate(copy.deepcopy(task))
            if inspect.isasyncgen(self._script):
                turn = await self._script.asend(result)
            else:
                # A script beside plain hooks may use what they hold, so it runs on their thread.
                turn = await self.caller.call(send) if self.caller.has_thread else send()
        except StopAsyncIteration:
            return None
        except Exception as error:
            raise as_fault("demonstrate", error) from None
        return None if turn is None else _turn_text(turn)

    async def _close(self) -> None:
        seconds = self._prepared.settings.tool_timeout
        try:
            if self._made and not self._restored and overrides(self._prepared.env, "close"):
                # What a cancelled call is still opening can only be closed once that call has returned.
                await self.caller.settle(seconds)
                async with asyncio.timeout(seconds):
                    await self._hook("close")
        except TimeoutError:
            raise EnvFault(f"close took over {seconds:g} s", "time") from None
        finally:
            self.caller.release()
            await self._mcp.close()

    async def _hook(self, name: str, *args: Any) -> Any:
        if not callable(method := getattr(self._env, name)):
            raise EnvFault(f"the attribute self.{name} hides the method {name}. Rename the attribute")
        try:
            return await self.caller.call(method, *args)
        except Exception as error:
            raise as_fault(name, error) from None


def make_instance(prepared: PreparedEnv, on_busy: Callable[[bool], None] = lambda busy: None) -> Instance:
    if not prepared.settings.agent:
        return Instance(prepared, on_busy)
    from freewheel.envs.runtime.agent_instance import AgentInstance  # it brings a server with it

    return AgentInstance(prepared, on_busy)


def as_parts(giver: str, score: Any) -> Parts:
    parts = score if isinstance(score, Mapping) else {FINAL_PART: score}
    return [(str(name), _finite(giver, name, value)) for name, value in parts.items()]


def _messages_from(hook: str, value: Any) -> list[Message]:
    try:
        return list(as_json(as_messages(value)))
    except ValueError as error:
        raise EnvFault(f"{hook} returned something wrong: {error}") from None


def _turn_text(turn: Any) -> str:
    try:
        return "\n".join(
            part if isinstance(part, str) else format_call(part["name"], part.get("arguments", {}))
            for part in (turn if isinstance(turn, list) else [turn])
        )
    except (KeyError, TypeError, AttributeError):
        raise EnvFault(
            f"demonstrate yielded {turn!r:.80}. "
            'Yield text, {"name": ..., "arguments": {...}} or a list of those'
        ) from None


def _as_text(result: Any, limit: int) -> str:
    text = result if isinstance(result, str) else _ENCODER.encode(result)
    if len(text) > limit:  # both ends are kept, since an error comes last
        head, tail = text[: limit - limit // 2], text[len(text) - limit // 2 :]
        text = f"{head}\n[{len(text) - limit} characters cut]\n{tail}"
    # Half of a surrogate pair, as from a file name in an unknown encoding, can't be tokenised.
    return text.encode(errors="replace").decode()


def _finite(hook: str, name: str, value: Any) -> float:
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):  # as from an array of several
        if not isinstance(value, str | bytes) and math.isfinite(number := float(value)):
            return number
    raise EnvFault(f"{hook} gave {value!r:.60} for '{name}', which is no finite number")
