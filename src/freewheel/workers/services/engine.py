"""What the worker of an embedded engine hosts."""

from pathlib import Path

import torch

from freewheel.engines.embedded.engine import EmbeddedEngine
from freewheel.model.policy import Policy
from freewheel.records import BroadcastInit, Snapshot
from freewheel.runtime.memory import release_freed_memory
from freewheel.runtime.spans import activity
from freewheel.weight_sync.broadcast import Receiver
from freewheel.weight_sync.checksums import check_checksums
from freewheel.weight_sync.flat_file import FlatFiles
from freewheel.weight_sync.stamp import check_stamp, read_stamp
from freewheel.workers.api import EMBEDDED_ENGINE, EngineApi
from freewheel.workers.placement import WorkerPlacement
from freewheel.workers.services.generation import EngineFactory, GenerationService
from freewheel.workers.specs import EngineSpec


@EMBEDDED_ENGINE.implementation
class EngineService(GenerationService, EngineApi):
    """An embedded engine with its own copy of the model, which takes new weights by any transport."""

    out_of_memory_advice = "Lower cache_gb or prefill_tokens, or give it a device of its own."

    def __init__(self, folder: Path, place: WorkerPlacement, spec: EngineSpec) -> None:
        super().__init__(place)
        torch.set_num_threads(place.threads)
        self._policy = Policy(
            folder, torch.device(place.device), getattr(torch, place.dtype), spec.lora, spec.vision
        )
        self._engine: EmbeddedEngine = EngineFactory(self._policy, place, spec).build(version=0)
        self._flat_files = FlatFiles(self._policy, getattr(torch, spec.snapshot_dtype))
        self._receiver: Receiver | None = None
        self._revision: int | None = None

    async def broadcast_ranks(self) -> int:
        return 1

    async def join_broadcast(self, broadcast_init: BroadcastInit) -> None:
        if self._receiver:
            self._receiver.close()
        self._receiver = Receiver(self._policy, broadcast_init)

    @activity("syncing")
    async def load(self, snapshot: Snapshot) -> None:
        if snapshot.revision != self._revision:
            if not snapshot.keeps_cache:
                self._engine.drop_cache()
            check_stamp(self._read_weights(snapshot), snapshot.revision)
            if snapshot.checksums:
                check_checksums(self._policy, snapshot.checksums)
            self._policy.fast_linears.forget_trained_weights()
        if self._revision is None:
            release_freed_memory()  # that of the weights it started with
        self._revision = snapshot.revision
        self._engine.version = snapshot.version
        self._busy_since = None

    async def set_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def _read_weights(self, snapshot: Snapshot) -> int:
        """Returns the revision that they were stamped with."""
        if snapshot.transport == "memory":
            return self._flat_files.read(snapshot.path)
        if snapshot.transport == "disk":
            self._policy.load(Path(snapshot.path))
            return read_stamp(Path(snapshot.path))
        assert self._receiver is not None
        return self._receiver.receive()
