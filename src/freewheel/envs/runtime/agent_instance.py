"""One episode of an agent, in its worker: runs it, and passes its calls to the controller."""

import asyncio
import copy
from collections.abc import Callable
from typing import Any

from freewheel.envs.agent import Agent
from freewheel.envs.runtime.faults import EnvFault, as_fault
from freewheel.envs.runtime.instance import Instance, Parts, as_parts
from freewheel.envs.runtime.prepared import PreparedEnv
from freewheel.gateway.openai_chat import ChatRequest, ChatResponse, RequestError
from freewheel.gateway.server import Gateway, Line
from freewheel.records import Episode, Message, Task


class AgentInstance(Instance):
    def __init__(self, prepared: PreparedEnv, on_busy: Callable[[bool], None]) -> None:
        super().__init__(prepared, on_busy)
        self._gateway: Gateway = prepared.shared
        self._line: Line = self._gateway.open()
        self._running: asyncio.Task[Any] | None = None

    async def _reset(self, task: Task) -> list[Message]:
        """Start it, and give the messages of its first call."""
        agent = self._prepared.env
        assert issubclass(agent, Agent)
        self._running = asyncio.create_task(
            self.caller.call(agent.run, copy.deepcopy(task), self._line.endpoint)
        )
        self._running.add_done_callback(self._hang_up)
        await self._line.has_news.wait()
        if not self._line.unsent:
            self._result()
            raise EnvFault(
                "the agent returned without calling the model. Have it use the endpoint that it is given"
            )
        return self._line.unsent[0].messages

    async def _listen(self) -> list[ChatRequest] | set[int]:
        """Its new calls. Once it has ended: the numbers of the answers that it got."""
        assert self._running is not None
        line = self._line
        await line.has_news.wait()
        if self._running.done():
            self._result()
            return line.heard
        line.has_news.clear()
        calls, line.unsent = line.unsent, []
        return calls

    async def _answer(self, number: int, answer: ChatResponse | RequestError) -> None:
        self._line.answer(number, answer)

    async def _reward(self, episode: Episode) -> Parts:
        if self._running is None:
            raise EnvFault("an agent's reward comes only from running it")
        return as_parts("the agent", self._result())

    async def _close(self) -> None:
        self._gateway.close(self._line)
        seconds = self._prepared.settings.tool_timeout
        try:
            if self._running and not self._running.done():
                self._running.cancel()
                await asyncio.wait([self._running], timeout=seconds)
                await self.caller.settle(seconds)  # a plain function ends when its next call is refused
                self.is_stuck = not self._running.done()
        finally:
            self.caller.release()

    def _hang_up(self, running: "asyncio.Task[Any]") -> None:
        if not running.cancelled():
            running.exception()  # it is reported if anyone is still listening
        self._gateway.close(self._line)
        self._line.has_news.set()

    def _result(self) -> Any:
        assert self._running is not None
        if self._running.cancelled():
            raise EnvFault("the agent was cancelled")
        if isinstance(error := self._running.exception(), Exception):
            raise as_fault("the agent", error)
        return self._running.result()
