"""Stand-ins that pass requests on to the controller, so that limits and caches hold for the whole run."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import replace
from typing import Any, cast

from freewheel.assistants.judges import JudgeClient
from freewheel.assistants.protocol import AssistantTurn, FrozenPolicy
from freewheel.assistants.second_model import SecondModel
from freewheel.assistants.second_models import SecondModels
from freewheel.config.recipe import Recipe
from freewheel.config.sections.rollout import JudgeSettings, PlaySettings
from freewheel.engines.protocol import Completion, Request
from freewheel.envs.queries import QueryClient
from freewheel.envs.runtime.throttle import Throttle
from freewheel.gateway.request import ChatRequest
from freewheel.playing.api import (
    AskAttachedJudge,
    AskSecondModel,
    Event,
    KeepToToolRate,
    Notice,
    Printed,
    SampleFromStart,
    TakeToolSlot,
    ToolSlotFreed,
    TracebackKept,
)
from freewheel.records import START
from freewheel.rewards.judge import JudgeRequest
from freewheel.runtime.local import on_this_machine
from freewheel.runtime.logs import WorkerLogs
from freewheel.runtime.protocol import OpenRuntime


class RelayedModels(SecondModels):
    """It starts no model, and opens no connection to one."""

    def __init__(self, recipe: Recipe, queries: QueryClient) -> None:
        super().__init__()
        self._queries = queries
        self.by_name = {name: _RelayedModel(name, queries) for name in recipe.models if name != START}
        self.start = cast(FrozenPolicy, _RelayedStart(queries))  # only the controller loads it

    @asynccontextmanager
    async def running(self, open_runtime: OpenRuntime = on_this_machine) -> AsyncIterator[None]:
        yield

    def _judge(self, name: str, key: str, settings: JudgeSettings) -> JudgeClient:
        return self._judges.setdefault(settings, _RelayedJudge(settings, self._queries))


class _RelayedModel(SecondModel):
    def __init__(self, name: str, queries: QueryClient) -> None:
        self.name = name
        self._queries = queries

    async def reply(self, request: ChatRequest) -> AssistantTurn:
        return await self._queries.send(AskSecondModel(self.name, request))


class _RelayedJudge(JudgeClient):
    def __init__(self, settings: JudgeSettings, queries: QueryClient) -> None:
        self._settings = settings
        self._queries = queries

    async def answer(self, request: JudgeRequest[Any]) -> Any:
        return await self._queries.send(AskAttachedJudge(self._settings, request))


class _RelayedStart:
    def __init__(self, queries: QueryClient) -> None:
        self._queries = queries

    def episode(self, key: int) -> AbstractContextManager[None]:
        return nullcontext()

    async def generate(self, key: int, request: Request) -> Completion:
        return await self._queries.send(SampleFromStart(replace(request, conversation=None)))


class RelayedThrottle(Throttle):
    """Without `tools.concurrency` and `tools.rate` it sends nothing."""

    def __init__(
        self, role: str, settings: PlaySettings, queries: QueryClient, notify: Callable[[Notice], None]
    ) -> None:
        super().__init__(None, settings.tool_rate)
        self._role = role
        self._queries = queries
        if settings.tool_concurrency:
            self.slots = _RelayedSlots(role, queries, notify)

    async def keep_to_rate(self) -> None:
        await self._queries.send(KeepToToolRate(self._role))


class _RelayedSlots:
    def __init__(self, role: str, queries: QueryClient, notify: Callable[[Notice], None]) -> None:
        self._role = role
        self._queries = queries
        self._notify = notify
        self._unwanted: set[asyncio.Task[None]] = set()

    async def acquire(self) -> None:
        """The query is never withdrawn, since its slot may be on the way already."""
        taking = asyncio.create_task(self._queries.send(TakeToolSlot(self._role)))
        try:
            await asyncio.shield(taking)
        except asyncio.CancelledError:
            self._unwanted.add(taking)
            taking.add_done_callback(self._give_back)
            raise

    def release(self) -> None:
        self._notify(ToolSlotFreed(self._role))

    def _give_back(self, taking: asyncio.Task[None]) -> None:
        self._unwanted.remove(taking)
        self.release()


class RelayedLogs(WorkerLogs):
    """Only the controller writes the run's logs and events."""

    def __init__(self, notify: Callable[[Notice], None]) -> None:
        super().__init__()
        self._notify = notify

    def on_output(self, name: str, process: str, text: str) -> None:
        self._notify(Printed(name, process, text))

    def keep_traceback(self, label: str, traceback: str) -> None:
        self._notify(TracebackKept(label, traceback))

    def event(self, kind: str, message: str) -> None:
        self._notify(Event(kind, message))
