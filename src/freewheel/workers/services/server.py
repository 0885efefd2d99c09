"""What the worker in front of a vLLM or SGLang server hosts.

It launches or attaches to the server, speaks HTTP with it, and dies when the server does. So supervision and
placement need know nothing about servers, and a launched one never has to listen beyond loopback.
"""

import asyncio
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from http import HTTPStatus
from pathlib import Path

from freewheel.cache import cache_root
from freewheel.engines.held_prompts import Continuation, HeldPrompts
from freewheel.engines.peer_requests import PeerRequests
from freewheel.engines.protocol import Completion, Request
from freewheel.engines.servers import SERVER_APIS
from freewheel.engines.servers.api import ServerRequirements, ServerVersions
from freewheel.engines.servers.engine import ServerEngine
from freewheel.engines.servers.experts import ExpertLayout
from freewheel.engines.servers.http import ConnectionPool, ServerError
from freewheel.engines.servers.process import ServerProcess
from freewheel.errors import InputError, RunError
from freewheel.image import Image
from freewheel.model.folder import read_config, refuse_adapters
from freewheel.network import LOOPBACK, raise_open_file_limit, reserved_port, use_interface_toward
from freewheel.records import BroadcastInit, Snapshot
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.service import Service
from freewheel.runtime.spans import SpanRecorder
from freewheel.workers.api import SERVER_ENGINE, ServerEngineApi
from freewheel.workers.placement import WorkerPlacement
from freewheel.workers.specs import EngineSpec

SPAN_SECONDS = 0.02
PROGRESS_CHECK_SECONDS = 2.0
STARTUP_CHECK_SECONDS = 0.25
KEY_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


@SERVER_ENGINE.implementation
class ServerService(Service, ServerEngineApi):
    """Makes a server look to the controller like any other engine."""

    def __init__(self, folder: Path, place: WorkerPlacement, spec: EngineSpec) -> None:
        settings = spec.settings
        self._settings = settings
        self._section = spec.section
        refuse_adapters(folder, SERVER_APIS[settings.kind].title)
        requirements = server_requirements(folder, place, spec)
        key_name = settings.api_key_env
        if key_name and place.url and key_name not in os.environ:
            raise InputError(
                f"{spec.section}.api_key_env: {key_name} is not set. Put the server's key in it."
            )
        self._reservation = ExitStack()  # it lasts as long as this worker
        port = self._reservation.enter_context(reserved_port(LOOPBACK))
        key = os.environ.get(key_name, "")
        if not (key or place.url):
            key = secrets.token_hex()
        connections = ConnectionPool(place.url or f"http://{LOOPBACK}:{port}", key)
        self._api = SERVER_APIS[settings.kind](connections, requirements)
        # Each request is a socket. A launched server inherits the limit, which SGLang may fail to raise.
        raise_open_file_limit()
        self._process = None
        if not place.url:
            use_interface_toward(LOOPBACK, also_nccl=not (spec.broadcast and spec.on_cluster))
            log = (
                cache_root() / "logs" / f"{settings.kind}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
            )
            self._process = ServerProcess(self._api, port, place.gpus, place.threads, log, spec.section)
        self._engine = ServerEngine(self._api)
        self._held_prompts = HeldPrompts()
        self._requests: dict[int, asyncio.Task[Completion]] = {}
        self._progress = 0
        self._is_asleep = spec.sleeps

    @property
    def progress(self) -> int:
        return self._progress

    @property
    def costs(self) -> dict[str, float]:
        return self._engine.cost_model.costs()

    async def start(self) -> None:
        with self._log_in_errors(), self._explain_refused_key():
            missing_flags = await self._wait_for_server()
            if missing_flags:
                raise InputError(
                    f"The {self._api.title} server at {self._api.http.url} can't serve this run. "
                    f"Start it with {', '.join(missing_flags)}."
                )
            await self._engine.start()
            if self._api.requirements.sleeps:
                await self._engine.sleep()

    async def monitor(self, spans: SpanRecorder) -> None:
        """Ends only by raising, when the server has gone."""
        with self._log_in_errors():
            await run_concurrently(self._record_spans(spans), self._check_progress())

    def for_peer(self) -> PeerRequests:
        return PeerRequests(self)

    async def generate(
        self, request_id: int, request: Request, continuation: Continuation | None = None
    ) -> Completion:
        request = self._held_prompts.restore(request, continuation)
        if self._is_asleep:  # a rollout worker had yet to hear of that
            return Completion()
        task = asyncio.current_task()
        assert task is not None
        self._requests[request_id] = task
        try:
            with self._log_in_errors():
                return await self._engine.generate(request)
        except asyncio.CancelledError:
            return Completion()
        finally:
            del self._requests[request_id]

    async def forget(self, conversations: list[int]) -> None:
        for conversation in conversations:
            self._held_prompts.forget(conversation)

    async def score(
        self,
        request_id: int,
        tokens: Sequence[int],
        count: int,
        temperature: float,
        images: Sequence[Image] = (),
    ) -> list[float]:
        with self._log_in_errors():
            return await self._engine.score(tokens, count, temperature)

    async def cancel(self, request_id: int) -> None:
        if request_id in self._requests:
            self._requests[request_id].cancel()

    async def load(self, snapshot: Snapshot) -> None:
        self._is_asleep = False
        with self._log_in_errors():
            await self._engine.load(snapshot)

    async def sleep(self) -> None:
        self._is_asleep = True
        with self._log_in_errors():
            await self._engine.sleep()

    async def versions(self) -> ServerVersions:
        with self._log_in_errors():
            return await self._api.versions()

    async def broadcast_ranks(self) -> int:
        return self._api.ranks

    async def join_broadcast(self, broadcast_init: BroadcastInit) -> None:
        with self._log_in_errors():
            await self._engine.join_broadcast(broadcast_init)

    async def set_threads(self, count: int) -> None:
        """A server keeps those that it started with."""

    @contextmanager
    def _log_in_errors(self) -> Iterator[None]:
        """Adds the end of a launched server's log to any error from it."""
        try:
            yield
        except ServerError as error:
            message = f"{error} {self._process.log_tail()}" if self._process else str(error)
            raise RunError(message) from None

    @contextmanager
    def _explain_refused_key(self) -> Iterator[None]:
        try:
            yield
        except ServerError as error:
            if error.status not in KEY_REFUSALS:
                raise
            raise InputError(
                f"{error} Name its key's variable in {self._section}.api_key_env. "
                "If it has both an API key and an admin key, they must be the same."
            ) from None

    async def _wait_for_server(self) -> list[str]:
        """Returns the flags that it lacks."""
        key = "startup_timeout" if self._process else "timeout"
        seconds = self._settings.startup_timeout if self._process else self._settings.timeout
        try:
            async with asyncio.timeout(seconds):
                while True:
                    missing_flags = await self._missing_flags()
                    if missing_flags is not None:
                        return missing_flags
                    self._check_process()
                    self._progress += 1
                    await asyncio.sleep(STARTUP_CHECK_SECONDS)
        except TimeoutError:
            raise ServerError(
                f"No {self._api.title} server answered at {self._api.http.url} within {seconds:g} s "
                f"({self._section}.{key})."
            ) from None

    async def _missing_flags(self) -> list[str] | None:
        """None while the server is not up."""
        api = self._api
        try:
            if self._process:
                await api.http.get("/health")  # SGLang answers other routes while it still warms up
            return await api.missing_flags()
        except ServerError as error:
            if error.status in KEY_REFUSALS:
                raise
            if error.status in (None, HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE):
                return None
            problem = str(error)
        except (KeyError, TypeError) as error:
            problem = f"Its description of itself lacks {error}."
        raise InputError(
            f"{self._section}: {api.http.url} is not a {api.title} server that can be used. {problem}"
        )

    async def _record_spans(self, spans: SpanRecorder) -> None:
        start = time.monotonic()
        while True:
            await asyncio.sleep(SPAN_SECONDS)
            self._check_process()
            end = time.monotonic()
            if self._engine.is_changing:
                spans.add("switching" if self._api.requirements.sleeps else "syncing", start, end)
            elif self._engine.is_generating:
                spans.add("generating", start, end)
            start = end

    async def _check_progress(self) -> None:
        seconds = self._settings.timeout
        previous = None
        while True:
            await asyncio.sleep(PROGRESS_CHECK_SECONDS)
            if not self._engine.is_generating or self._engine.is_changing:
                continue
            change_count = self._engine.change_count
            try:
                current = await asyncio.wait_for(self._engine.progress(), seconds)
            except (TimeoutError, ServerError) as error:
                if self._engine.is_changing or self._engine.change_count != change_count:
                    continue  # a paused server need not answer
                raise ServerError(
                    str(error) or f"Its server gave no sign of life for {seconds:g} s."
                ) from None
            if current != previous:
                self._progress += 1
            previous = current

    def _check_process(self) -> None:
        if self._process and self._process.has_ended:
            raise ServerError(f"Its {self._api.title} server has ended.")


def server_requirements(folder: Path, place: WorkerPlacement, spec: EngineSpec) -> ServerRequirements:
    config = read_config(folder)
    return ServerRequirements(
        settings=spec.settings,
        model=folder,
        max_episode_tokens=spec.max_episode_tokens,
        dtype=place.dtype,
        on_cpu=place.device == "cpu",
        memory_share=place.memory_share,
        neighbours_share=place.neighbours_share,
        seed=spec.seed,
        lora=spec.lora,
        experts=ExpertLayout.from_config(config) if spec.routes else None,
        is_tied=bool(config.get("tie_word_embeddings")),
        supports=spec.supports,
        broadcast=spec.broadcast,
        sleeps=spec.sleeps,
    )
