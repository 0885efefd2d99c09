"""The embedded engine in its worker, as a source of tokens for each request."""

import asyncio
import itertools
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from freewheel.commands.export.serving_settings import ServingSettings
from freewheel.config.sections.workers import DEDICATED_GPU_SHARE, EngineSettings
from freewheel.engines.protocol import Request
from freewheel.errors import InputError
from freewheel.gateway.request import RequestError
from freewheel.runtime.local import LocalRuntime
from freewheel.runtime.service import Callback
from freewheel.runtime.worker import Client, WorkerDied
from freewheel.workers.api import MODEL_TOOLS, STREAMING_ENGINE, ModelToolsApi, NewTokens, StreamingEngineApi
from freewheel.workers.placement import MAX_THREADS_BESIDE_GPU, Hardware, WorkerPlacement, gains_from_cpu_bf16
from freewheel.workers.specs import EngineSpec

UNAVAILABLE = RequestError("The server is stopping.", "server_stopping", 503)


@dataclass(frozen=True)
class EngineOptions:
    """The command's flags for the engine. None is left to the hardware, or to the engine's default."""

    device: str | None = None
    dtype: str | None = None
    memory_share: float | None = None
    max_running: int | None = None


class TokenStream:
    """The tokens of one request that have been sampled and not yet taken."""

    def __init__(self) -> None:
        self.prefilled = 0
        self._tokens: list[int] = []
        self._changed = asyncio.Event()
        self._is_closed = False

    def put(self, update: NewTokens) -> None:
        self.prefilled = update.prefilled
        self._tokens += update.tokens
        self._changed.set()

    def close(self) -> None:
        self._is_closed = True
        self._changed.set()

    async def take(self) -> list[int]:
        """Waits for at least one."""
        await self._changed.wait()
        if self._is_closed:
            raise UNAVAILABLE.copy()
        tokens = self._tokens
        self._tokens = []
        self._changed.clear()
        return tokens


class StreamingEngine:
    """Call `start` first."""

    def __init__(self) -> None:
        self._worker: Client[StreamingEngineApi]
        self._streams: dict[int, TokenStream] = {}
        self._request_ids = itertools.count()
        self._settings = EngineSettings()

    async def start(
        self,
        runtime: LocalRuntime,
        folder: Path,
        trained: ServingSettings,
        context: int,
        options: EngineOptions,
    ) -> WorkerPlacement:
        """Returns where the model runs, once it is loaded."""
        tools = await runtime.start("set-up worker", MODEL_TOOLS())
        hardware = await tools.call(ModelToolsApi.hardware)
        tools.disconnect()
        await runtime.stop(tools)
        place = place_engine(options, hardware, trained.dtype, is_wide=gains_from_cpu_bf16(folder))
        if options.max_running:
            self._settings = EngineSettings(max_running=options.max_running)
        spec = EngineSpec(self._settings, context, secrets.randbits(32), trained.lora, trained.vision)
        service = STREAMING_ENGINE(folder, place, spec, Callback(self._on_tokens))
        self._worker = await runtime.start("engine", service)
        await self._worker.ping()
        return place

    async def raise_on_death(self) -> None:
        silence = asyncio.ensure_future(self._fail_on_silence())
        try:
            await self._worker.raise_on_death()
        finally:
            silence.cancel()

    def close(self) -> None:
        """Every request that is open, and any later one, gets an error."""
        self._worker.disconnect()
        for stream in self._streams.values():
            stream.close()

    @contextmanager
    def sample(self, request: Request) -> Iterator[TokenStream]:
        """The end of the block aborts the request, if it still runs."""
        if self._worker.is_dead:
            raise UNAVAILABLE.copy()
        request_id = next(self._request_ids)
        self._worker.tell(StreamingEngineApi.stream, request_id, request)
        self._streams[request_id] = TokenStream()
        try:
            yield self._streams[request_id]
        finally:
            del self._streams[request_id]
            self._worker.tell(StreamingEngineApi.cancel, request_id)

    def _on_tokens(self, updates: list[NewTokens]) -> None:
        for update in updates:
            if update.request_id in self._streams:
                self._streams[update.request_id].put(update)

    async def _fail_on_silence(self) -> None:
        seconds = self._settings.timeout
        await self._worker.wait_for_silence(seconds)
        self._worker.fail(WorkerDied(f"The engine gave no sign of life for {seconds:g} s."))


def place_engine(
    options: EngineOptions, hardware: Hardware, trained_dtype: str, *, is_wide: bool
) -> WorkerPlacement:
    """It computes as training did, unless that was in bf16 and this is a CPU where bf16 is slower."""
    devices = [*(f"cuda:{index}" for index in range(hardware.gpus)), "cpu"]
    device = options.device or devices[0]
    if device not in devices:
        raise InputError(f"--device: there is no '{device}' here. Choose from: {', '.join(devices)}.")
    is_cpu = device == "cpu"
    has_fast_bf16 = not is_cpu or (hardware.cpu_bf16 and is_wide)
    dtype = options.dtype or (trained_dtype if has_fast_bf16 else "float32")
    threads = hardware.cores if is_cpu else min(hardware.cores, MAX_THREADS_BESIDE_GPU)
    return WorkerPlacement(device, dtype, threads, options.memory_share or DEDICATED_GPU_SHARE)
