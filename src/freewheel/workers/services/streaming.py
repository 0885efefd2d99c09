"""What the worker of `freewheel serve` hosts."""

from dataclasses import dataclass, replace
from pathlib import Path

from freewheel.engines.protocol import Completion, Request
from freewheel.model.folder import base_of
from freewheel.runtime.memory import release_freed_memory
from freewheel.runtime.service import Callback
from freewheel.workers.api import STREAMING_ENGINE, NewTokens, StreamingEngineApi
from freewheel.workers.placement import WorkerPlacement
from freewheel.workers.services.engine import EngineService
from freewheel.workers.specs import EngineSpec


@dataclass
class _Stream:
    completion: Completion
    sent: int = 0


@STREAMING_ENGINE.implementation
class StreamingEngineService(EngineService, StreamingEngineApi):
    """An embedded engine that sends what each step has sampled in one message."""

    out_of_memory_advice = "Lower --memory-share, --max-running or --context."

    def __init__(
        self, folder: Path, place: WorkerPlacement, spec: EngineSpec, on_tokens: Callback[[list[NewTokens]]]
    ) -> None:
        """With `spec.lora`, adapters stay apart as they did in training. Merging would round them in bf16."""
        base = base_of(folder) if spec.lora else None
        super().__init__(base or folder, place, spec if base else replace(spec, lora=None))
        if base:
            self._policy.load(folder)
            self._policy.fast_linears.forget_trained_weights()
        release_freed_memory()
        self._on_tokens = on_tokens
        self._streams: dict[int, _Stream] = {}

    async def stream(self, request_id: int, request: Request) -> None:
        self._streams[request_id] = _Stream(self._engine.submit(request_id, request, on_done=lambda _: None))

    async def cancel(self, request_id: int) -> None:
        await super().cancel(request_id)
        self._streams.pop(request_id, None)

    def work(self) -> None:
        super().work()
        updates = []
        for request_id, stream in list(self._streams.items()):
            completion = stream.completion
            if len(completion.tokens) > stream.sent:
                updates.append(NewTokens(request_id, completion.tokens[stream.sent :], completion.prefilled))
                stream.sent = len(completion.tokens)
                completion.supports.clear()  # only a trainer needs them, and a large top-k makes them huge
            if completion.finish != "abort":
                del self._streams[request_id]
        if updates:
            self._on_tokens(updates)
