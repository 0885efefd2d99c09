"""What an engine's worker and a trainer's rank have in common: serving requests with the embedded engine."""

import asyncio
import time
from collections.abc import Sequence
from typing import ClassVar, cast

import torch

from freewheel.engines.cost_model import CostModel
from freewheel.engines.embedded.budget import cache_capacity, plain_settings
from freewheel.engines.embedded.engine import EmbeddedEngine
from freewheel.engines.held_prompts import Continuation, HeldPrompts
from freewheel.engines.peer_requests import PeerRequests
from freewheel.engines.protocol import Completion, Request
from freewheel.engines.remote import GenerationApi
from freewheel.errors import RunError
from freewheel.image import Image
from freewheel.model.policy import Policy
from freewheel.runtime.service import Service
from freewheel.runtime.spans import activity
from freewheel.workers.placement import WorkerPlacement
from freewheel.workers.specs import EngineSpec

CUDA_ERROR_MEMORY_ALLOCATION = 2


class EngineFactory:
    """Sizes the cache once, so that a trainer can build an engine each time that it waits."""

    def __init__(self, policy: Policy, place: WorkerPlacement, spec: EngineSpec) -> None:
        self._policy = policy
        self._spec = spec
        self._dtype = getattr(torch, place.dtype)
        self._capacity = cache_capacity(
            policy,
            self._dtype,
            spec.settings.cache_gb,
            place.memory_share,
            spec.max_episode_tokens,
            spec.section,
        )
        self._settings = spec.settings
        if policy.plain:
            self._settings = plain_settings(spec.settings, self._capacity, spec.max_episode_tokens)

    def build(self, version: int) -> EmbeddedEngine:
        seed = hash((self._spec.seed, version))
        engine = EmbeddedEngine(self._policy, self._settings, self._capacity, seed, self._dtype)
        engine.version = version
        return engine


class GenerationService(Service):
    """Serves requests whenever it has an engine, and measures what they cost."""

    out_of_memory_advice: ClassVar[str]
    _engine: EmbeddedEngine | None = None

    def __init__(self, place: WorkerPlacement) -> None:
        # On one core, time that goes to other processes is no cost of the work. `plan` adds it back.
        has_one_core = place.device == "cpu" and place.threads == 1
        self._clock = time.thread_time if has_one_core else time.monotonic
        self._cost_model = CostModel()
        self._busy_since: float | None = None
        self._held_prompts = HeldPrompts()

    @classmethod
    def explain(cls, error: Exception) -> Exception:
        if _is_out_of_memory(error):
            return RunError(f"It ran out of memory. {cls.out_of_memory_advice}")
        return error

    @property
    def costs(self) -> dict[str, float]:
        return self._cost_model.costs()

    @property
    def busy(self) -> bool:
        return self._engine is not None and self._engine.busy

    @property
    def progress(self) -> int:
        engine = self._engine  # read once, since the main thread may drop it
        return engine.tokens_computed if engine else 0

    def for_peer(self) -> PeerRequests:
        return PeerRequests(cast(GenerationApi, self))  # each subclass that listens is one

    @activity("generating")
    def work(self) -> None:
        assert self._engine is not None
        started = self._busy_since or self._clock()  # the calls handled between two steps count too
        step_size = self._engine.step()
        now = self._clock()
        self._cost_model.add(*step_size, now - started)
        self._busy_since = now if self._engine.busy else None

    @activity("generating")
    async def generate(
        self, request_id: int, request: Request, continuation: Continuation | None = None
    ) -> Completion:
        request = self._held_prompts.restore(request, continuation)
        if self._engine is None:  # a rollout worker had yet to hear that this rank no longer generates
            return Completion()
        conversation = continuation.conversation if continuation else None
        completion: asyncio.Future[Completion] = asyncio.Future()
        self._engine.submit(request_id, request, completion.set_result, conversation)
        return await completion

    async def forget(self, conversations: list[int]) -> None:
        for conversation in conversations:
            self._held_prompts.forget(conversation)
            if self._engine is not None:
                self._engine.forget(conversation)

    async def score(
        self,
        request_id: int,
        tokens: Sequence[int],
        count: int,
        temperature: float,
        images: Sequence[Image] = (),
    ) -> list[float]:
        assert self._engine is not None
        completion: asyncio.Future[Completion] = asyncio.Future()
        self._engine.submit_scoring(request_id, tokens, count, temperature, completion.set_result, images)
        return (await completion).logprobs

    async def cancel(self, request_id: int) -> None:
        if self._engine is not None:
            self._engine.abort(request_id)


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, torch.AcceleratorError):  # from CUDA itself, outside torch's allocator
        return getattr(error, "error_code", None) == CUDA_ERROR_MEMORY_ALLOCATION
    return isinstance(error, torch.OutOfMemoryError)
