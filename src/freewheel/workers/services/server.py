"""The worker that stands beside a vLLM or SGLang server, and looks to the controller like any engine.

It launches or attaches to the server, speaks HTTP with it, and dies when the server does. So supervision and
placement need know nothing about servers, and a launched one never has to listen beyond loopback.
"""

import asyncio
import os
import resource
import threading
import time
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from freewheel.cache import cache_root
from freewheel.engines.protocol import Completion, Request
from freewheel.engines.servers.api import Experts, Needs
from freewheel.engines.servers.engine import ServerEngine
from freewheel.engines.servers.http import Connections, ServerError
from freewheel.engines.servers.process import ServerProcess
from freewheel.engines.servers.sglang import Sglang
from freewheel.engines.servers.vllm import Vllm
from freewheel.errors import InputError, RunError
from freewheel.model.folder import read_config, refuse_adapters
from freewheel.network import LOOPBACK, free_port, use_interface_toward
from freewheel.records import BroadcastInit, Snapshot
from freewheel.runtime.serving import Service
from freewheel.runtime.spans import SpanRecorder
from freewheel.workers.placement import WorkerPlacement
from freewheel.workers.specs import EngineSpec

Answer = TypeVar("Answer")
APIS = {"vllm": Vllm, "sglang": Sglang}
TICK_SECONDS, TICKS_TO_A_CHECK = 0.02, 100


class ServerService(Service):
    def __init__(self, folder: Path, place: WorkerPlacement, job: EngineSpec) -> None:
        settings, self._section = job.settings, job.section
        refuse_adapters(folder, APIS[settings.kind].title)
        needs = Needs(
            settings=settings,
            model=folder,
            longest=job.longest,
            dtype=place.dtype,
            on_cpu=place.device == "cpu",
            memory_share=place.memory_share,
            neighbours_share=place.neighbours_share,
            seed=job.seed,
            lora=job.lora,
            experts=Experts.of(read_config(folder)) if job.routes else None,
            is_tied=bool(read_config(folder).get("tie_word_embeddings")),
            supports=job.supports,
            broadcast=job.broadcast,
            sleeps=job.sleeps,
        )
        if (key := settings.api_key_env) and place.url and key not in os.environ:
            raise InputError(f"{job.section}.api_key_env: {key} is not set. Put the server's key in it.")
        port = free_port(LOOPBACK)
        connections = Connections(place.url or f"http://{LOOPBACK}:{port}", os.environ.get(key, ""))
        self._api = APIS[settings.kind](connections, needs)
        self._process = None
        if not place.url:
            use_interface_toward(LOOPBACK, also_nccl=not (job.broadcast and job.on_cluster))
            log = (
                cache_root() / "logs" / f"{settings.kind}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
            )
            self._process = ServerProcess(self._api, port, place.gpus, place.threads, log, job.section)
        with suppress(ValueError):  # each request is a socket
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._engine, self._loop = ServerEngine(self._api), asyncio.new_event_loop()
        self._requests: dict[int, asyncio.Task[Any]] = {}
        self._progress = 0
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    @property
    def progress(self) -> int:
        return self._progress

    @property
    def costs(self) -> dict[str, float]:
        return self._engine.pace.costs()

    def start(self, spans: SpanRecorder) -> Future[None]:
        self._submit(self._come_up()).result()
        return self._submit(self._keep_watch(spans))

    def generate(self, ticket: int, request: Request) -> Future[Completion]:
        return self._submit(self._generate(ticket, request))

    def score(
        self, ticket: int, tokens: Sequence[int], count: int, temperature: float
    ) -> Future[list[float]]:
        return self._submit(self._engine.score(tokens, count, temperature))

    def cancel(self, ticket: int) -> None:
        async def cancel() -> None:
            if ticket in self._requests:
                self._requests[ticket].cancel()

        self._submit(cancel())

    def load(self, snapshot: Snapshot) -> Future[None]:
        return self._submit(self._engine.load(snapshot))

    def sleep(self) -> Future[None]:
        return self._submit(self._engine.sleep())

    def ranks(self) -> int:
        return self._api.ranks

    def join(self, broadcast_init: BroadcastInit) -> Future[None]:
        return self._submit(self._engine.join(broadcast_init))

    def use_threads(self, count: int) -> None:
        """A server keeps those that it started with."""

    def _submit(self, work: Coroutine[Any, Any, Answer]) -> Future[Answer]:
        async def explained() -> Answer:
            try:
                return await work
            except ServerError as error:
                raise RunError(
                    f"{error} {self._process.last_words()}" if self._process else str(error)
                ) from None

        return asyncio.run_coroutine_threadsafe(explained(), self._loop)

    async def _generate(self, ticket: int, request: Request) -> Completion:
        task = asyncio.current_task()
        assert task is not None
        self._requests[ticket] = task
        try:
            return await self._engine.generate(request)
        except asyncio.CancelledError:
            return Completion()
        finally:
            del self._requests[ticket]

    async def _come_up(self) -> None:
        api, settings = self._api, self._api.needs.settings
        key = "startup_timeout" if self._process else "timeout"
        try:
            async with asyncio.timeout(seconds := getattr(settings, key)):
                while (missing := await self._try_greeting()) is None:
                    self._check_process()
                    self._progress += 1
                    await asyncio.sleep(0.25)
        except TimeoutError:
            raise ServerError(
                f"No {api.title} server answered at {api.http.url} within {seconds:g} s "
                f"({self._section}.{key})."
            ) from None
        if missing:
            raise InputError(
                f"The {api.title} server at {api.http.url} can't serve this run. "
                f"Start it with {', '.join(missing)}."
            )
        await self._engine.start()
        if api.needs.sleeps:
            await self._engine.sleep()

    async def _try_greeting(self) -> list[str] | None:
        """None while it is not up."""
        api = self._api
        try:
            if self._process:
                await api.http.get("/health")  # SGLang answers other routes while it still warms up
            return await api.missing_flags()
        except ServerError as error:
            if error.status in (401, 403):
                raise InputError(f"{error} Name its key's variable in {self._section}.api_key_env.") from None
            if error.status in (None, 502, 503):
                return None
            problem = str(error)
        except (KeyError, TypeError) as error:
            problem = f"Its description of itself lacks {error}."
        raise InputError(
            f"{self._section}: {api.http.url} is not a {api.title} server that can be used. {problem}"
        )

    async def _keep_watch(self, spans: SpanRecorder) -> None:
        """Ends only by raising, when the server has gone."""
        checking, last = asyncio.ensure_future(self._check_progress()), time.monotonic()
        while not checking.done():
            await asyncio.sleep(TICK_SECONDS)
            self._check_process()
            before, last = last, time.monotonic()
            if self._engine.changing.locked():
                spans.add("switching" if self._api.needs.sleeps else "syncing", before, last)
            elif self._engine.is_generating:
                spans.add("generating", before, last)
        checking.result()

    async def _check_progress(self) -> None:
        seconds, seen = self._api.needs.settings.timeout, None
        while True:
            await asyncio.sleep(TICK_SECONDS * TICKS_TO_A_CHECK)
            if not self._engine.is_generating or self._engine.changing.locked():
                continue
            changes = self._engine.changes
            try:
                before, seen = seen, await asyncio.wait_for(self._api.progress(), seconds)
            except (TimeoutError, ServerError) as error:
                if self._engine.changing.locked() or self._engine.changes != changes:
                    continue  # a paused server need not answer
                silence = f"Its server gave no sign of life for {seconds:g} s."
                raise ServerError(str(error) or silence) from None
            self._progress += seen != before

    def _check_process(self) -> None:
        if self._process and self._process.has_ended:
            raise ServerError(f"Its {self._api.title} server has ended.")
