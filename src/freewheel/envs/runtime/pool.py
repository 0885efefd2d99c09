"""An environment's worker processes: keeps enough of them running, and picks one for each episode."""

import asyncio
import itertools
import time
from collections.abc import Callable

from freewheel.config.sections.rollout import PlaySettings
from freewheel.envs.runtime.env_worker import REPLY_SECONDS, EnvWorker
from freewheel.envs.runtime.protocol import EnvResult
from freewheel.envs.runtime.service import ENV_SERVICE, EnvApi
from freewheel.envs.runtime.worker_link import STOP_SECONDS, WorkerLink
from freewheel.envs.tools import Tool
from freewheel.errors import InputError
from freewheel.runtime.protocol import Runtime, Setup
from freewheel.runtime.worker import Client, WorkerDied

SETUP = Setup([ENV_SERVICE.module])
MAX_ISOLATED = 8
SETUP_ALLOWANCE = 10
"""A later worker may take this many times as long to set up as the first did, and a tool's time-out more."""


class WorkerPool:
    """Use it with `async with`. A lost worker is replaced when the next episode needs one."""

    def __init__(
        self,
        runtime: Runtime,
        settings: PlaySettings,
        sources: dict[str, bytes],
        on_worker_lost: Callable[[str], None],
        *,
        awaits_close: bool,
    ) -> None:
        self.runtime = runtime
        self._settings = settings
        self._sources = sources
        self._on_worker_lost = on_worker_lost
        # Long enough for a cancelled call and then for `close`. What takes longer ends in the background.
        self._close_wait_seconds = 2 * settings.tool_timeout + REPLY_SECONDS if awaits_close else 0.0
        self._setup_seconds = settings.episode_timeout
        self._shared: list[EnvWorker] = []
        self._alive: set[EnvWorker] = set()
        self._episode_ids = itertools.count()
        self._isolated_slots = asyncio.Semaphore(MAX_ISOLATED)
        self._closing: set[asyncio.Task[EnvResult[None]]] = set()

    async def __aenter__(self) -> "WorkerPool":
        started = time.monotonic()
        try:
            for worker in self._shared_workers():
                client = await asyncio.shield(worker.client)
                await client.ping()
        except BaseException as error:
            await self.__aexit__()
            if isinstance(error, WorkerDied):
                raise InputError(f"its worker could not start. {error}") from None
            raise
        self._setup_seconds = SETUP_ALLOWANCE * (time.monotonic() - started) + self._settings.tool_timeout
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._closing:
            await asyncio.wait(self._closing, timeout=STOP_SECONDS)
        for worker in self._alive:
            worker.episodes.clear()
            worker.stop()
        lifetimes = [worker.lifetime for worker in self._alive]
        await asyncio.gather(*lifetimes, *self._closing, return_exceptions=True)

    async def link(self, *, isolated: bool) -> WorkerLink:
        """Link a new episode to the worker with the fewest episodes, or to a worker of its own."""
        if isolated:
            await self._isolated_slots.acquire()
            worker = self._start_worker()
            worker.is_draining = True
            worker.lifetime.add_done_callback(lambda _: self._isolated_slots.release())
        else:
            worker = min(self._shared_workers(), key=lambda worker: len(worker.episodes))
        return WorkerLink(
            worker,
            next(self._episode_ids),
            self._closing,
            close_wait_seconds=self._close_wait_seconds,
            is_isolated=isolated,
        )

    async def mcp_tools(self) -> dict[str, Tool]:
        client = await self._first_client()
        return await client.call(EnvApi.mcp_tools)

    async def resource_usage(self) -> dict[str, int]:
        """The resources that the first worker holds, once its episodes have closed."""
        await asyncio.gather(*self._closing, return_exceptions=True)
        client = await self._first_client()
        return await client.call(EnvApi.resource_usage)

    async def _first_client(self) -> Client[EnvApi]:
        return await asyncio.shield(self._shared_workers()[0].client)

    def _shared_workers(self) -> list[EnvWorker]:
        """The workers that take new episodes. Any that are missing are started."""
        self._shared = [worker for worker in self._shared if not worker.is_draining]
        while len(self._shared) < self._settings.tool_workers:
            self._shared.append(self._start_worker())
        return self._shared

    def _start_worker(self) -> EnvWorker:
        worker = EnvWorker(self.runtime, self._settings, self._sources, self._setup_seconds)
        self._alive.add(worker)
        worker.lifetime.add_done_callback(lambda _: self._on_worker_ended(worker))
        return worker

    def _on_worker_ended(self, worker: EnvWorker) -> None:
        self._alive.discard(worker)
        if worker.is_ready and not worker.was_stopped and not worker.lifetime.cancelled():
            cause = worker.client.result().death.result()
            self._on_worker_lost(str(cause))
