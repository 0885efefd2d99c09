"""Calls one episode's instance in a worker, and decides whose fault it is when that worker is lost."""

import asyncio
import time
from collections.abc import Awaitable
from typing import Concatenate

from freewheel.envs.queries import OnQuery, QueryResult
from freewheel.envs.runtime.env_worker import EnvWorker, WorkerBlocked
from freewheel.envs.runtime.faults import EnvFault
from freewheel.envs.runtime.protocol import EnvResult, EpisodeApi, Interruption, Link, Params, Request, Value
from freewheel.envs.runtime.service import EnvApi
from freewheel.errors import InputError, RunError
from freewheel.runtime.service import Method
from freewheel.runtime.worker import NodeLost

STOP_SECONDS = 0.25
"""How long a call that has timed out gets to stop."""
BLOCKED_SECONDS = 1.0
"""A worker that has been silent for longer has its event loop blocked."""
CUT_OFF_SHARE = 0.1
"""A call is not to blame for its time if its node was cut off for more than this share of it."""

# An episode gains suspicion each time that it loses its worker, by what it was doing then.
BYSTANDER_SUSPICION = 1
RUNNING_SUSPICION = 3
ISOLATING_SUSPICION = 8
"""With this much suspicion an episode gets a worker of its own, where a crash can only be its own fault."""


class WorkerLost(Exception):
    """The episode needs a new instance, and is not known to be at fault."""

    def __init__(self, suspicion: int) -> None:
        self.suspicion = suspicion


class SuspectedCrash(EnvFault):
    """A shared worker died while only this episode's code ran. It may have been killed from outside."""


class WorkerLink(Link):
    """A lost worker surfaces here as `EnvFault` for the episode that caused it, else as `WorkerLost`."""

    def __init__(
        self,
        worker: EnvWorker,
        episode_id: int,
        closing: set[asyncio.Task[EnvResult[None]]],
        *,
        close_wait_seconds: float,
        is_isolated: bool,
    ) -> None:
        """A `close` that is not waited for to its end stays in `closing` for as long as it runs."""
        self._worker = worker
        self._episode_id = episode_id
        self._closing = closing
        self._close_wait_seconds = close_wait_seconds
        self._is_isolated = is_isolated
        self._activity = ""
        self._called_at = time.monotonic()
        worker.episodes.add(episode_id)

    def call(
        self, method: Request[Params, Value], /, *args: Params.args, **kwargs: Params.kwargs
    ) -> Awaitable[EnvResult[Value]]:
        is_tool = method.__name__ == EpisodeApi.call_tool.__name__
        self._activity = f"the tool {args[0]}" if is_tool else method.__name__
        self._called_at = time.monotonic()
        return self._call_service(method, *args, **kwargs)

    def listen(self, on_query: OnQuery) -> None:
        self._worker.query_listeners[self._episode_id] = on_query

    def answer(self, result: QueryResult) -> None:
        self._worker.client.result().tell(EnvApi.answer, self._episode_id, result)

    async def interrupt(self) -> Interruption:
        # A call that never began, or that another's blocking held up, did not time out by its own fault.
        suspects = list(self._worker.executing)
        if self._worker.client.result().silence > BLOCKED_SECONDS:
            suspects = suspects[-1:]
        interruption = await self._call_service(EnvApi.interrupt, STOP_SECONDS)
        is_innocent = self._episode_id not in suspects or self._was_cut_off()
        if is_innocent and not self._is_isolated:
            raise WorkerLost(BYSTANDER_SUSPICION)
        return interruption

    async def close(self, seconds: float) -> EnvResult[None]:
        closing = asyncio.create_task(self._close(max(seconds, STOP_SECONDS)))
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)
        if self._close_wait_seconds and self._worker.is_ready:
            await asyncio.wait([closing], timeout=self._close_wait_seconds)
        return closing.result() if closing.done() else EnvResult()

    async def _close(self, seconds: float) -> EnvResult[None]:
        self._activity = "close"
        try:
            return await self._call_service(EnvApi.close, seconds)
        except WorkerLost:
            return EnvResult()
        except EnvFault as fault:
            return EnvResult(fault=fault)
        finally:
            self._worker.remove_episode(self._episode_id)

    async def _call_service(
        self,
        method: Method[EnvApi, Concatenate[int, Params], Value],
        /,
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> Value:
        worker = self._worker
        try:
            client = worker.client.result() if worker.is_ready else await asyncio.shield(worker.client)
            return await client.call(method, self._episode_id, *args, **kwargs)
        except (InputError, RunError) as error:
            raise self._blame(error) from None

    def _was_cut_off(self) -> bool:
        """During the last call."""
        starting = self._worker.client
        if starting.exception():
            return False
        late_seconds = starting.result().contact.late_seconds(since=self._called_at)
        return late_seconds > CUT_OFF_SHARE * (time.monotonic() - self._called_at)

    def _blame(self, error: Exception) -> EnvFault | WorkerLost:
        worker = self._worker
        # An episode that brings down one node after another is isolated in the end, and then blamed.
        if (isinstance(error, NodeLost) or self._was_cut_off()) and not self._is_isolated:
            return WorkerLost(BYSTANDER_SUSPICION)
        if not worker.is_ready:
            return EnvFault(f"its worker could not start. {error}")
        suspects = list(worker.executing)
        if self._is_isolated or (suspects == [self._episode_id] and not worker.was_stopped):
            message = f"its worker was lost in {self._activity}. {error}"
            if isinstance(error, WorkerBlocked):
                return EnvFault(message, "time")
            return EnvFault(message) if self._is_isolated else SuspectedCrash(message)
        if worker.was_stopped or self._episode_id not in suspects:
            return WorkerLost(BYSTANDER_SUSPICION)
        # The code that began last is the likeliest to have ended the worker.
        return WorkerLost(ISOLATING_SUSPICION if self._episode_id == suspects[-1] else RUNNING_SUSPICION)
