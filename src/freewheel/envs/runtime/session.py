"""The controller's side of one episode's environment: time-outs, limits and retries."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, cast

from freewheel.config.sections.rollout import PlaySettings
from freewheel.envs.env import Env
from freewheel.envs.loading import overrides
from freewheel.envs.runtime.faults import EnvFault
from freewheel.envs.runtime.protocol import (
    AgentAnswer,
    AgentUpdate,
    EnvResult,
    EpisodeApi,
    EpisodeWithoutTraces,
    Interruption,
    Link,
    Params,
    Request,
    RewardParts,
    Value,
)
from freewheel.envs.runtime.throttle import Throttle
from freewheel.envs.tools import Tool
from freewheel.image import Content, text_of
from freewheel.records import AddedTool, Episode, Message, Task, ToolCall


class Session:
    """What a rollout talks to. Use it with `async with`, so that the environment's `close` always runs.

    Its clocks run in the controller, so they hold across workers, and even if a worker hangs.
    """

    def __init__(
        self,
        link: Link,
        env: type[Env],
        tools: Mapping[str, Tool],
        settings: PlaySettings,
        throttle: Throttle,
        deadline: float,
    ) -> None:
        self.ends_without_valid_call = env.ends_without_valid_call
        self.finished = False
        self.finishes_after_turn = False
        self._link = link
        self._env = env
        self._tools = dict(tools)
        self._new_tools: list[Tool] = []
        self._settings = settings
        self._throttle = throttle
        self._credits: RewardParts = []
        self._episode = Episode(Task({}))
        self._episode_deadline = deadline
        self._request_deadline: float | None = None
        self._interruption = Interruption(has_stopped=True)

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """The schemas of the tools that the model may call now."""
        return [tool.schema for tool in self._tools.values()]

    @property
    def only_responds(self) -> bool:
        return not self._tools and overrides(self._env, "respond")

    async def __aenter__(self) -> "Session":
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        deadline = self._request_deadline or self._episode_deadline
        closing = asyncio.ensure_future(self._link.close(deadline - asyncio.get_running_loop().time()))
        try:
            self._unpack(await asyncio.shield(closing))
        except asyncio.CancelledError:
            await asyncio.gather(closing, return_exceptions=True)
            raise
        except EnvFault:
            # The first fault is the one to report, and an audit that was cut off must not cost the reward.
            if error_type is None and self._episode.audit_error is None:
                raise

    async def reset(self, episode: Episode) -> list[Message]:
        """Returns the prompt. From here on, the environment's `info` and side effects go into `episode`."""
        self._episode = episode
        messages = await self._call(EpisodeApi.reset, episode.task)
        self.offer_new_tools()
        return list(messages)

    async def restore(self, episode: Episode) -> None:
        """In place of `reset`, restore an earlier episode's `info` and touched resources."""
        self._episode = episode
        await self._call(EpisodeApi.restore, episode.info, list(episode.touched))

    async def respond(self, text: str) -> list[Message]:
        if not overrides(self._env, "respond"):
            return []
        return await self._call(EpisodeApi.respond, text)

    async def call_tool(self, call: ToolCall) -> Content:
        """Run a parsed call and fill in its result. A crash or a time-out that isn't retried is a fault.

        Returns the result with its images, which the call's own record leaves out.
        """
        tool = self._tools.get(call.name)
        if tool is None:
            tools = ", ".join(self._tools) or "none"
            call.result = f"Error: bad call to {call.name}: there is no such tool. The tools are: {tools}."
            call.valid = False
            call.error = True
            return call.result
        while True:
            try:
                async with self._throttle:
                    return await self._try_call(call, tool.mark.timeout or self._settings.tool_timeout)
            except EnvFault:
                can_repeat = tool.mark.idempotent and self._interruption.has_stopped
                if not can_repeat or call.retries >= self._settings.tool_retries:
                    raise
            # The jitter keeps the episodes that an outage hit from all coming back at once.
            await asyncio.sleep(self._settings.tool_retry_wait * 2**call.retries * random.uniform(0.5, 1.5))
            call.retries += 1

    async def _try_call(self, call: ToolCall, timeout: float) -> Content:
        started = time.monotonic()
        try:
            async with self._timeout(timeout):
                content, outcome = await self._call(EpisodeApi.call_tool, call.name, call.arguments)
        except TimeoutError:
            call.fault = "timeout"
            call.seconds = timeout
            raise EnvFault(
                f"the tool {call.name} took over {timeout:g} s", "time", self._interruption.stack
            ) from None
        except EnvFault as fault:
            call.fault = "timeout" if fault.exceeded == "time" else "crash"
            call.seconds = time.monotonic() - started
            raise
        call.fault = None
        call.seconds = time.monotonic() - started
        call.valid = outcome != "invalid"
        call.error = outcome != "ok"
        call.result = text_of(content)
        return content

    @asynccontextmanager
    async def _timeout(self, seconds: float) -> AsyncIterator[None]:
        """Interrupts a request that takes too long, and raises TimeoutError.

        A request that is cancelled keeps its deadline, by which `close` tells whether it is stuck.
        """
        self._request_deadline = asyncio.get_running_loop().time() + seconds
        try:
            async with asyncio.timeout_at(self._request_deadline):
                yield
        except TimeoutError:
            self._interruption = await self._link.interrupt()
            self._request_deadline = None
            raise
        except EnvFault:
            self._request_deadline = None
            raise
        self._request_deadline = None

    async def demonstrate(self, last_result: Any) -> str | None:
        """The next scripted turn, or None after the last."""
        return await self._call(EpisodeApi.demonstrate, self._episode.task, last_result)

    async def poll_agent(self, answer: AgentAnswer | None) -> AgentUpdate:
        """Give the agent `answer`, and wait until it makes a request or ends."""
        return await self._call(EpisodeApi.poll_agent, answer)

    async def set_attempts(self, attempts: list[dict[str, Any]]) -> None:
        await self._call(EpisodeApi.set_attempts, attempts)

    async def reward(self) -> RewardParts:
        # A copy, which keeps the environment's objects out of the stored episode.
        parts = await self._call(EpisodeApi.reward, EpisodeWithoutTraces.of(self._episode))
        return self.take_intermediate_rewards() + parts

    async def audit(self) -> None:
        """Give the episode its audit, if there is an auditor. Whatever goes wrong leaves its reward alone."""
        judge = self._settings.reward.audit_judge
        if judge is None and not overrides(self._env, "audit"):
            return
        seconds_left = self._episode_deadline - asyncio.get_running_loop().time()
        seconds = min(judge.timeout if judge else self._settings.tool_timeout, seconds_left / 2)
        try:
            async with self._timeout(seconds):
                self._episode.audit = await self._call(
                    EpisodeApi.audit, EpisodeWithoutTraces.of(self._episode)
                )
        except TimeoutError:
            self._episode.audit_error = f"the audit took over {seconds:g} s"
            self._episode.traceback = self._interruption.stack
        except EnvFault as fault:
            self._episode.audit_error = str(fault)
            self._episode.traceback = fault.traceback

    def offer_new_tools(self) -> None:
        """Between turns, since a turn may call only the tools that its prompt listed."""
        for tool in self._new_tools:
            self._tools[tool.mark.name] = tool
            self._episode.added_tools.append(AddedTool(tool.schema, self._episode.turns))
        self._new_tools = []

    def take_intermediate_rewards(self) -> RewardParts:
        """The intermediate rewards that `add_reward` has been given since the last call."""
        credits = self._credits
        self._credits = []
        return credits

    async def _call(
        self, method: Request[Params, Value], /, *args: Params.args, **kwargs: Params.kwargs
    ) -> Value:
        return self._unpack(await self._link.call(method, *args, **kwargs))

    def _unpack(self, result: EnvResult[Value]) -> Value:
        """Record the call's side effects, such as rewards and new tools.

        Then return the value, or raise the fault.
        """
        self.finished = result.finished
        self.finishes_after_turn = result.finishes_after_turn
        self._new_tools += result.new_tools
        self._credits += result.credits
        self._episode.touched += result.touched
        self._episode.proposed_tasks += result.proposed_tasks
        if result.info is not None:
            self._episode.info = result.info
        if result.fault:
            raise result.fault
        return cast(Value, result.value)
