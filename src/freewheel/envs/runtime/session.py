"""The controller's side of one episode's environment: time-outs, limits and retries."""

import asyncio
import copy
import random
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Protocol

from freewheel.config.sections.rollout import PlaySettings
from freewheel.envs.env import Env
from freewheel.envs.loading import overrides
from freewheel.envs.runtime.faults import EnvFault
from freewheel.envs.runtime.instance import EnvResult, Parts
from freewheel.envs.runtime.throttle import Throttle
from freewheel.envs.tools import Tool
from freewheel.gateway.openai_chat import ChatRequest, ChatResponse, RequestError
from freewheel.records import AddedTool, Episode, Message, Task, ToolCall


class Link(Protocol):
    """The way to an `Instance`."""

    async def ask(self, request: str, *args: Any) -> EnvResult: ...

    async def interrupt(self) -> bool:
        """End the request that was just given up on, and say whether it stopped."""

    async def close(self, seconds: float) -> EnvResult:
        """A request that is still running has `seconds` left before it counts as stuck."""


class Session:
    """Use it with `async with`, so that the environment's `close` always runs."""

    def __init__(
        self,
        link: Link,
        env: type[Env],
        tools: Mapping[str, Tool],
        settings: PlaySettings,
        throttle: Throttle,
        deadline: float,
    ) -> None:
        self._link = link
        self._env = env
        self._tools = dict(tools)
        self._new_tools: list[Tool] = []
        self._settings, self._throttle = settings, throttle
        self._credits: Parts = []
        self._episode = Episode(Task({}))
        self.ends_without_valid_call = env.ends_without_valid_call
        self.finished = False
        self.finishes_after_turn = False
        self._deadline, self._is_stuck = deadline, False
        self._request_deadline: float | None = None

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """Of the tools that the model may call now."""
        return [tool.schema for tool in self._tools.values()]

    @property
    def only_responds(self) -> bool:
        return not self._tools and overrides(self._env, "respond")

    async def __aenter__(self) -> "Session":
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        left = (self._request_deadline or self._deadline) - asyncio.get_running_loop().time()
        closing = asyncio.ensure_future(self._link.close(left))
        try:
            self._read(await asyncio.shield(closing))
        except asyncio.CancelledError:
            await asyncio.gather(closing, return_exceptions=True)
            raise
        except EnvFault:
            # The first fault is the one to report, and an audit that was cut off must not cost the reward.
            if kind is None and self._episode.audit_error is None:
                raise

    async def reset(self, episode: Episode) -> list[Message]:
        """From here on, what the environment notes goes into `episode`."""
        self._episode = episode
        messages = list(await self._ask("reset", episode.task))
        self.offer_new_tools()
        return messages

    async def restore(self, episode: Episode) -> None:
        """Stand in for `reset`, with the notes of an episode that was played before."""
        self._episode = episode
        await self._ask("restore", episode.info, list(episode.touched))

    async def respond(self, text: str) -> list[Message]:
        return list(await self._ask("respond", text)) if overrides(self._env, "respond") else []

    async def call(self, call: ToolCall) -> None:
        """Run a parsed call and fill in its result."""
        if (tool := self._tools.get(call.name)) is None:
            tools = ", ".join(self._tools) or "none"
            call.result = f"Error: bad call to {call.name}: there is no such tool. The tools are: {tools}."
            call.valid, call.error = False, True
            return None
        while True:
            try:
                async with self._throttle:
                    return await self._attempt(call, tool.mark.timeout or self._settings.tool_timeout)
            except EnvFault:
                if not tool.mark.idempotent or self._is_stuck or call.retries >= self._settings.tool_retries:
                    raise
            # The jitter keeps the episodes that an outage hit from all coming back at once.
            await asyncio.sleep(self._settings.tool_retry_wait * 2**call.retries * random.uniform(0.5, 1.5))
            call.retries += 1

    async def listen(self) -> list[ChatRequest] | set[int]:
        """An agent's next calls. Once it has ended: the numbers of those whose answers it got."""
        news: list[ChatRequest] | set[int] = await self._ask("listen")
        return news

    async def answer(self, number: int, answer: ChatResponse | RequestError) -> None:
        await self._ask("answer", number, answer)

    async def note_attempts(self, attempts: list[dict[str, Any]]) -> None:
        await self._ask("note_attempts", attempts)

    async def reward(self) -> Parts:
        # A copy, so that the environment's own objects stay out of the stored episode.
        parts: Parts = await self._ask("reward", copy.copy(self._episode))
        return self.take_credits() + parts

    async def audit(self) -> None:
        """Give the episode its audit, if there is an auditor. Whatever goes wrong leaves its reward alone."""
        judge = self._settings.reward.audit_judge
        if judge is None and not overrides(self._env, "audit"):
            return
        left = self._deadline - asyncio.get_running_loop().time()
        seconds = min(judge.timeout if judge else self._settings.tool_timeout, left / 2)
        try:
            async with self._limit(seconds):
                self._episode.audit = await self._ask("audit", copy.copy(self._episode))
        except TimeoutError:
            self._episode.audit_error = f"the audit took over {seconds:g} s"
        except EnvFault as fault:
            self._episode.audit_error = str(fault)

    async def demonstrate(self, result: Any) -> str | None:
        """The next scripted turn, given the last one's result."""
        turn: str | None = await self._ask("demonstrate", self._episode.task, result)
        return turn

    def offer_new_tools(self) -> None:
        """Between turns, since a turn may call only the tools that its prompt listed."""
        for tool in self._new_tools:
            self._tools[tool.mark.name] = tool
            self._episode.added_tools.append(AddedTool(tool.schema, self._episode.turns))
        self._new_tools = []

    def take_credits(self) -> Parts:
        """What `add_reward` has been given since the last time."""
        credits, self._credits = self._credits, []
        return credits

    async def _attempt(self, call: ToolCall, seconds: float) -> None:
        started = time.monotonic()
        try:
            async with self._limit(seconds):
                call.result, outcome = await self._ask("call", call.name, call.arguments)
        except TimeoutError:
            call.fault, call.seconds = "timeout", seconds
            raise EnvFault(f"the tool {call.name} took over {seconds:g} s", "time") from None
        except EnvFault as fault:
            call.fault = "timeout" if fault.exceeded == "time" else "crash"
            call.seconds = time.monotonic() - started
            raise
        call.fault, call.seconds = None, time.monotonic() - started
        call.valid, call.error = outcome != "invalid", outcome != "done"

    @asynccontextmanager
    async def _limit(self, seconds: float) -> AsyncIterator[None]:
        """A request that is cancelled keeps its deadline, by which `close` tells whether it is stuck."""
        self._request_deadline = asyncio.get_running_loop().time() + seconds
        try:
            async with asyncio.timeout_at(self._request_deadline):
                yield
        except TimeoutError:
            self._is_stuck, self._request_deadline = not await self._link.interrupt(), None
            raise
        except EnvFault:
            self._request_deadline = None
            raise
        self._request_deadline = None

    async def _ask(self, request: str, *args: Any) -> Any:
        return self._read(await self._link.ask(request, *args))

    def _read(self, answer: EnvResult) -> Any:
        self.finished = answer.finished
        self.finishes_after_turn = answer.finishes_after_turn
        self._new_tools += answer.tools
        self._credits += answer.credits
        self._episode.touched += answer.touched
        self._episode.proposed_tasks += answer.proposed_tasks
        if answer.info is not None:
            self._episode.info = answer.info
        if answer.fault:
            raise EnvFault(answer.fault, answer.exceeded)
        return answer.value
