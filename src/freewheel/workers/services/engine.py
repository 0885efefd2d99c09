"""What an embedded engine's worker hosts. The controller never imports this module, since it needs torch."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import torch

from freewheel.config.sections.workers import InferenceSettings
from freewheel.engines.cost_model import CostModel
from freewheel.engines.embedded.budget import cache_capacity
from freewheel.engines.embedded.engine import EmbeddedEngine
from freewheel.engines.protocol import Completion, Request
from freewheel.model.policy import Policy
from freewheel.records import BroadcastInit, Snapshot
from freewheel.runtime.memory import release_freed_memory
from freewheel.runtime.serving import Service
from freewheel.runtime.spans import activity
from freewheel.weight_sync.broadcast import Receiver
from freewheel.weight_sync.flat_file import FlatFiles
from freewheel.weight_sync.stamp import check_stamp, read_stamp
from freewheel.workers.placement import WorkerPlacement
from freewheel.workers.specs import EngineSpec


@dataclass(frozen=True)
class EngineRecipe:
    """What it takes to make an engine, checked once."""

    policy: Policy
    settings: InferenceSettings
    capacity: int
    seed: int
    dtype: torch.dtype

    @classmethod
    def of(cls, policy: Policy, place: WorkerPlacement, job: EngineSpec) -> "EngineRecipe":
        dtype = getattr(torch, place.dtype)
        capacity = cache_capacity(
            policy, dtype, job.settings.cache_gb, place.memory_share, job.longest, job.section
        )
        return cls(policy, job.settings, capacity, job.seed, dtype)

    def build(self, version: int) -> EmbeddedEngine:
        engine = EmbeddedEngine(
            self.policy, self.settings, self.capacity, hash((self.seed, version)), self.dtype
        )
        engine.version = version
        return engine


class Generating(Service):
    """Serves an engine's requests, whenever it has an engine."""

    _engine: EmbeddedEngine | None = None

    def __init__(self, place: WorkerPlacement) -> None:
        # On one core, time that goes to other processes is no cost of the work. `plan` adds it back.
        self._clock = time.thread_time if (place.device, place.threads) == ("cpu", 1) else time.monotonic
        self._pace = CostModel()
        self._busy_since: float | None = None

    @property
    def costs(self) -> dict[str, float]:
        return self._pace.costs()

    @property
    def busy(self) -> bool:
        return self._engine is not None and self._engine.busy

    @property
    def progress(self) -> int:
        engine = self._engine
        return engine.tokens_computed if engine else 0

    @activity("generating")
    def work(self) -> None:
        assert self._engine is not None
        started = self._busy_since or self._clock()  # the calls handled between two steps count too
        done = self._engine.step()
        self._pace.add(*done, (now := self._clock()) - started)
        self._busy_since = now if self._engine.busy else None

    @activity("generating")
    def generate(self, ticket: int, request: Request) -> Future[Completion]:
        assert self._engine is not None
        answer: Future[Completion] = Future()
        self._engine.submit(ticket, request, answer.set_result)
        return answer

    def score(
        self, ticket: int, tokens: Sequence[int], count: int, temperature: float
    ) -> Future[list[float]]:
        assert self._engine is not None
        answer: Future[list[float]] = Future()
        self._engine.submit_scoring(
            ticket, tokens, count, temperature, lambda done: answer.set_result(done.logprobs)
        )
        return answer

    def cancel(self, ticket: int) -> None:
        if self._engine is not None:
            self._engine.abort(ticket)


class EngineService(Generating):
    out_of_memory_advice = "Lower cache_gb or prefill_tokens, or give it a device of its own."

    def __init__(self, folder: Path, place: WorkerPlacement, job: EngineSpec) -> None:
        super().__init__(place)
        torch.set_num_threads(place.threads)
        self._policy = Policy(folder, torch.device(place.device), getattr(torch, place.dtype), job.lora)
        self._engine: EmbeddedEngine = EngineRecipe.of(self._policy, place, job).build(version=0)
        self._flat_files = FlatFiles(self._policy, getattr(torch, job.snapshot_dtype))
        self._receiver: Receiver | None = None
        self._revision: int | None = None

    def ranks(self) -> int:
        return 1

    def join(self, broadcast_init: BroadcastInit) -> None:
        if self._receiver:
            self._receiver.close()
        self._receiver = Receiver(self._policy, broadcast_init)

    @activity("syncing")
    def load(self, snapshot: Snapshot) -> None:
        if snapshot.revision != self._revision:
            if not snapshot.keeps_cache:
                self._engine.drop_cache()
            check_stamp(self._take_weights(snapshot), snapshot.revision)
        if self._revision is None:
            release_freed_memory()  # that of the weights it started with
        self._revision, self._engine.version, self._busy_since = snapshot.revision, snapshot.version, None

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def _take_weights(self, snapshot: Snapshot) -> int:
        if snapshot.transport == "memory":
            return self._flat_files.read(snapshot.path)
        if snapshot.transport == "disk":
            self._policy.load(Path(snapshot.path))
            return read_stamp(Path(snapshot.path))
        assert self._receiver is not None
        return self._receiver.receive()
