"""An environment's worker processes: where an episode goes, and who is to blame when a worker is lost."""

import asyncio
import itertools
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Concatenate

from freewheel.config.sections.rollout import PlaySettings
from freewheel.envs.runtime.faults import EnvFault
from freewheel.envs.runtime.protocol import EnvResult, Params, Request, Value
from freewheel.envs.runtime.service import ENV_SERVICE, EnvApi
from freewheel.errors import InputError, RunError
from freewheel.runtime.protocol import Runtime, Setup
from freewheel.runtime.service import Callback, Method
from freewheel.runtime.worker import Client, Worker, WorkerDied

SETUP = Setup([ENV_SERVICE.module])
# How long a call gets to stop, and how much longer than a time-out a worker gets to answer.
STOP_SECONDS, REPLY_SECONDS = 0.25, 3.0
LEAVE_SECONDS = 10.0
ISOLATING_SUSPICION = 8
"""An episode that has gathered this much plays in a worker of its own, where a crash can only be its own."""
MAX_ISOLATED = 8
BLOCKED_SECONDS = 1.0
BLOCKED = "stopped answering: an `async` method must never block."
SETUP_ALLOWANCE = 10
"""A later worker may take this many times as long to set up as the first did, and a tool's time-out more."""


class WorkerLost(Exception):
    """The episode has to start again, and is not known to be at fault."""

    def __init__(self, suspicion: int) -> None:
        self.suspicion = suspicion


class WorkerBlocked(WorkerDied):
    """Some episode's code kept the worker from answering for longer than a call may take."""


class _Member:
    """One worker's life."""

    def __init__(
        self, runtime: Runtime, settings: PlaySettings, sources: dict[str, bytes], setup_seconds: float
    ) -> None:
        self._runtime, self._settings, self._sources = runtime, settings, sources
        self.episodes: set[int] = set()
        self.executing: dict[int, None] = {}
        """The episodes whose code is running, in the order in which it began."""
        self.is_ready = self.is_retired = self.is_dismissed = False
        self._over = asyncio.Event()
        self.worker = asyncio.create_task(self._start())
        self.life = asyncio.create_task(self._live(setup_seconds))

    def release(self, episode: int) -> None:
        self.episodes.discard(episode)
        if self.is_retired and not self.episodes:
            self.end()

    def end(self) -> None:
        self.is_retired = True
        self._over.set()

    async def _start(self) -> Client[EnvApi]:
        name = f"worker of {self._settings.name}"
        service = ENV_SERVICE(
            self._settings, sys.path, self._sources, Callback(self._on_busy), Callback(self._on_stuck)
        )
        worker = await self._runtime.start(name, service)
        worker.death.add_done_callback(lambda _: self.end())
        self._ready = worker.ping()
        self._ready.add_done_callback(self._note_ready)
        return worker

    async def _live(self, setup_seconds: float) -> None:
        await asyncio.wait([self.worker])
        if self.worker.exception():
            self.end()
            return
        worker = self.worker.result()
        watch = asyncio.create_task(self._watch(worker, setup_seconds))
        await self._over.wait()
        watch.cancel()
        self.is_dismissed = not worker.death.done()
        if self.is_dismissed and self.is_ready and not self.episodes:
            with suppress(TimeoutError, WorkerDied):
                await asyncio.wait_for(worker.call(EnvApi.leave), LEAVE_SECONDS)
        await self._runtime.stop(worker)

    async def _watch(self, worker: Worker, setup_seconds: float) -> None:
        if (await asyncio.wait([self._ready], timeout=setup_seconds))[1]:
            worker.fail(WorkerDied(f"Its `setup` took over {setup_seconds:.0f} s."))
        await worker.wait_for_silence(self._settings.tool_timeout + REPLY_SECONDS)
        worker.fail(WorkerBlocked(f"The {worker.name} {BLOCKED}"))

    def _note_ready(self, report: asyncio.Future[None]) -> None:
        self.is_ready = report.exception() is None

    def _on_busy(self, episode: int, is_busy: bool) -> None:
        if is_busy:
            self.executing[episode] = None
        else:
            self.executing.pop(episode, None)

    def _on_stuck(self, episode: int) -> None:
        if not self.is_retired:
            # Only the end of the process ends a stuck call. Its neighbours get a while to finish.
            self.is_retired = True
            if not self._settings.agent:  # whose episodes are each one call, with `episode_timeout`
                asyncio.get_running_loop().call_later(self._settings.tool_timeout, self.end)


class WorkerPool:
    def __init__(
        self, runtime: Runtime, settings: PlaySettings, sources: dict[str, bytes], *, awaits_close: bool
    ) -> None:
        self.settings, self.awaits_close = settings, awaits_close
        self.runtime, self._sources = runtime, sources
        self.on_lost: Callable[[str], None] = lambda cause: None
        self._setup_seconds = settings.episode_timeout
        self._shared: list[_Member] = []
        self._alive: set[_Member] = set()
        self._ids = itertools.count()
        self._isolation = asyncio.Semaphore(MAX_ISOLATED)
        self.closing: set[asyncio.Task[EnvResult[None]]] = set()

    async def __aenter__(self) -> "WorkerPool":
        started = time.monotonic()
        try:
            for member in self._staff():
                await (await asyncio.shield(member.worker)).ping()
        except BaseException as error:
            await self.__aexit__()
            if isinstance(error, WorkerDied):
                raise InputError(f"its worker could not start. {error}") from None
            raise
        self._setup_seconds = SETUP_ALLOWANCE * (time.monotonic() - started) + self.settings.tool_timeout
        return self

    async def __aexit__(self, *_: object) -> None:
        if self.closing:
            await asyncio.wait(self.closing, timeout=STOP_SECONDS)
        for member in self._alive:
            member.episodes.clear()
            member.end()
        await asyncio.gather(*(member.life for member in self._alive), *self.closing, return_exceptions=True)

    async def link(self, *, isolated: bool) -> "WorkerLink":
        if isolated:
            await self._isolation.acquire()
            member = self._hire()
            member.is_retired = True
            member.life.add_done_callback(lambda _: self._isolation.release())
        else:
            member = min(self._staff(), key=lambda member: len(member.episodes))
        return WorkerLink(self, member, next(self._ids), isolated)

    async def resource_usage(self) -> dict[str, int]:
        """Of the first worker, once its episodes have closed."""
        await asyncio.gather(*self.closing, return_exceptions=True)
        return dict(await self.ask_first(EnvApi.vitals))

    async def ask_first(self, method: Method[EnvApi, [], Value]) -> Value:
        return await (await asyncio.shield(self._staff()[0].worker)).call(method)

    def _staff(self) -> list[_Member]:
        self._shared = [member for member in self._shared if not member.is_retired]
        self._shared += [self._hire() for _ in range(self.settings.tool_workers - len(self._shared))]
        return self._shared

    def _hire(self) -> _Member:
        member = _Member(self.runtime, self.settings, self._sources, self._setup_seconds)
        self._alive.add(member)
        member.life.add_done_callback(lambda _: self._bury(member))
        return member

    def _bury(self, member: _Member) -> None:
        self._alive.discard(member)
        if member.is_ready and not member.is_dismissed and not member.life.cancelled():
            self.on_lost(str(member.worker.result().death.result()))


class WorkerLink:
    """The way to one episode's instance in a worker."""

    def __init__(self, pool: WorkerPool, member: _Member, episode: int, isolated: bool) -> None:
        self._pool, self._member, self._id, self._isolated = pool, member, episode, isolated
        self._doing = ""
        member.episodes.add(episode)

    async def call(
        self, method: Request[Params, Value], /, *args: Params.args, **kwargs: Params.kwargs
    ) -> EnvResult[Value]:
        self._doing = f"the tool {args[0]}" if method.__name__ == "call_tool" else method.__name__
        answer = await self._call(EnvApi.request, method.__name__, args, kwargs)
        assert answer is not None  # only a cancelled request has none, and nobody awaits that
        return answer

    async def interrupt(self) -> bool:
        member = self._member
        # A call that never began, or that another's blocking held up, did not time out by its own fault.
        suspects, is_blocked = list(member.executing), member.worker.result().silence > BLOCKED_SECONDS
        was_held_up = self._id not in (suspects[-1:] if is_blocked else suspects)
        stopped: bool = await self._call(EnvApi.interrupt, STOP_SECONDS)
        if was_held_up and not self._isolated:
            raise WorkerLost(1)
        return stopped

    async def close(self, seconds: float) -> EnvResult[None]:
        closing = asyncio.create_task(self._close(max(seconds, STOP_SECONDS)))
        self._pool.closing.add(closing)
        closing.add_done_callback(self._pool.closing.discard)
        if self._pool.awaits_close and self._member.is_ready:
            # Long enough for a cancelled call and then for `close`. What takes longer ends in the background.
            await asyncio.wait([closing], timeout=2 * self._pool.settings.tool_timeout + REPLY_SECONDS)
        return closing.result() if closing.done() else EnvResult()

    async def _close(self, seconds: float) -> EnvResult[None]:
        self._doing = "close"
        try:
            answer: EnvResult[None] = await self._call(EnvApi.close, seconds)
        except WorkerLost:
            return EnvResult()
        except EnvFault as fault:
            return EnvResult(fault=fault)
        finally:
            self._member.release(self._id)
        return answer

    async def _call(
        self,
        method: Method[EnvApi, Concatenate[int, Params], Value],
        /,
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> Value:
        member = self._member
        try:
            worker = member.worker.result() if member.is_ready else await asyncio.shield(member.worker)
            return await worker.call(method, self._id, *args, **kwargs)
        except (InputError, RunError) as error:
            raise self._blame(error) from None

    def _blame(self, error: Exception) -> Exception:
        member = self._member
        if not member.is_ready:
            return EnvFault(f"its worker could not start. {error}")
        suspects = list(member.executing)
        if self._isolated or (suspects == [self._id] and not member.is_dismissed):
            message = f"its worker was lost in {self._doing}. {error}"
            return EnvFault(message, "time" if isinstance(error, WorkerBlocked) else None)
        if member.is_dismissed or self._id not in suspects:
            return WorkerLost(1)
        return WorkerLost(ISOLATING_SUSPICION if self._id == suspects[-1] else 3)
