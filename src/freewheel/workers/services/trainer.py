"""What each of a trainer's ranks hosts."""

import errno
import os
import pickle
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError

from freewheel.config.mesh import Axis
from freewheel.errors import InputError, RunError
from freewheel.model.policy import Policy
from freewheel.model.ranks import Ranks
from freewheel.network import address_toward
from freewheel.records import (
    BroadcastInit,
    Snapshot,
    StepRecord,
    StepResult,
    TeacherScores,
    Trace,
    WeightChecksums,
)
from freewheel.runtime.memory import release_freed_memory
from freewheel.runtime.spans import activity
from freewheel.trainer.saving import SavedState
from freewheel.trainer.shares import Traces, episodes_of_rank
from freewheel.trainer.trainer import Trainer
from freewheel.weight_sync.broadcast import Sender
from freewheel.weight_sync.checksums import checksums_in
from freewheel.weight_sync.flat_file import FlatFiles
from freewheel.weight_sync.inference_copy import InferenceCopy, inference_memory_share
from freewheel.weight_sync.stamp import write_stamp
from freewheel.workers.api import TRAINER, FiledBatch, TrainerApi
from freewheel.workers.placement import WorkerPlacement
from freewheel.workers.services import rehearsing
from freewheel.workers.services.fetching import fetch_share
from freewheel.workers.services.generation import EngineFactory, GenerationService
from freewheel.workers.services.teacher import score_traces
from freewheel.workers.specs import TeacherSpec, TrainerSpec
from freewheel.workers.trainer_memory import persistent_bytes

PEER_LOSS_SECONDS = 5.0
FORWARD_PASSES_PER_STEP = 3
"""A backward pass costs as much as two forward ones."""


@TRAINER.implementation
class TrainerService(GenerationService, TrainerApi):
    """One rank. Given `spec.engine` it also generates: from its live weights, or if sharded from a copy."""

    out_of_memory_advice = (
        "Lower trainer.micro_batch_tokens, set trainer.activation_checkpointing, "
        "raise trainer.workers to shard it over more devices, "
        "or split long episodes with trainer.context_parallel."
    )

    def __init__(self, folder: Path, place: WorkerPlacement, spec: TrainerSpec) -> None:
        super().__init__(place)
        torch.set_num_threads(place.threads)
        if spec.broadcast and spec.broadcast.kind == "sglang":
            os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")  # as SGLang does, and both sides must agree
        dtype = getattr(torch, place.dtype)
        policy = _load_policy(folder, torch.device(place.device), dtype, spec)
        self._policy = policy
        self._rank = spec.rank
        self._mesh = spec.settings.mesh
        self._dtype = dtype
        self._trainer = Trainer(policy, spec.settings, spec.algorithm, dtype, spec.algorithm_inputs)
        self._snapshot_dtype = getattr(torch, spec.snapshot_dtype)
        self._flat_files = FlatFiles(policy, self._snapshot_dtype)
        self._checksums_at_start = checksums_in(policy, torch.bfloat16)
        self._sender = Sender(policy, self._snapshot_dtype, spec.broadcast) if spec.broadcast else None
        self._inference_copy: InferenceCopy | None = None
        self._engine_factory = self._prepare_colocation(place, spec)
        self._idle_optimizer_device = (
            torch.device("cpu") if spec.settings.offload_optimizer else policy.device
        )
        self._threads = place.threads
        self._switch_seconds = 0.0
        self._training_seconds = 0.0
        self._trained_tokens = 0.0
        self._checkpoint_writer = ThreadPoolExecutor(1)
        self._checkpoint_folder: Path | None = None
        release_freed_memory()

    @classmethod
    def explain(cls, error: Exception) -> Exception:
        error = super().explain(error)
        if torch.distributed.is_initialized() and not isinstance(error, InputError | RunError):
            # A collective raises a bare RuntimeError when another rank has died. If that is the cause, the
            # controller hears of that rank meanwhile, names it, and ends this one.
            time.sleep(PEER_LOSS_SECONDS)
        return error

    @property
    def costs(self) -> dict[str, float]:
        if not self._trained_tokens:
            return super().costs
        return super().costs | {"train_seconds": self._training_seconds / self._trained_tokens}

    @property
    def progress(self) -> int:
        buckets_sent = self._sender.buckets_sent if self._sender else 0
        return super().progress + self._trainer.passes + self._blocks_written() + buckets_sent

    @activity("training")
    async def step(self, record: StepRecord, share: Traces) -> StepResult:
        started = self._clock()
        result = self._trainer.step(record, share)
        self._training_seconds += self._clock() - started
        self._trained_tokens += result.packed_tokens / self._policy.ranks.count
        return result

    @activity("training")
    async def step_from_files(self, pickled_batch: bytes, sent: dict[int, list[Trace]]) -> StepResult:
        batch: FiledBatch = pickle.loads(pickled_batch)
        own = episodes_of_rank(batch.record, self._rank, self._mesh)
        return await self.step(batch.record, fetch_share(batch, own, sent))

    async def logprobs(self, trace: Trace, temperature: float) -> list[float]:
        return self._trainer.score(trace, temperature)

    @activity("training")
    async def score_as_teacher(self, traces: Sequence[Trace], spec: TeacherSpec) -> list[TeacherScores]:
        return score_traces(self._policy, self._dtype, traces, spec, self._trainer.count_pass)

    async def notices(self) -> dict[str, str]:
        return self._trainer.notices

    @activity("checkpointing")
    async def restore(self, checkpoint: Path) -> None:
        self._trainer.restore(checkpoint)
        release_freed_memory()

    @activity("checkpointing")
    def save_checkpoint(self, folder: Path) -> Future[OSError | None]:
        self._checkpoint_folder = folder
        state = self._trainer.copy_state()
        return self._checkpoint_writer.submit(self._write_checkpoint, state, folder)

    async def save_policy(self, folder: Path) -> None:
        self._policy.save(folder)

    @activity("syncing")
    async def write_snapshot(self, snapshot: Snapshot) -> OSError | None:
        if snapshot.transport == "memory":
            self._flat_files.write(snapshot.path, snapshot.revision)
            return None
        folder = Path(snapshot.path)
        weights = self._policy.copy_weights(self._snapshot_dtype)

        def write() -> None:
            self._policy.save(folder, weights)
            write_stamp(folder, snapshot.revision)

        return _disk_error_of(write, folder, weights)

    @activity("syncing")
    async def checksums(self) -> WeightChecksums:
        rounded = checksums_in(self._policy, torch.bfloat16)
        is_rounded = self._snapshot_dtype == torch.bfloat16
        sent = rounded if is_rounded else checksums_in(self._policy, self._snapshot_dtype)
        return WeightChecksums(sent, rounded, self._checksums_at_start)

    async def open_broadcast(self, engine: str, engine_ranks: int, engine_host: str) -> BroadcastInit:
        assert self._sender is not None
        return self._sender.open_group(engine, engine_ranks, address_toward(engine_host))

    @activity("syncing")
    async def broadcast(self, revision: int, engines: list[str]) -> dict[str, str]:
        assert self._sender is not None
        return self._sender.send(revision, engines)

    async def try_collectives(self, axis: Axis) -> float:
        return rehearsing.try_collectives(self._policy, axis)

    async def add_noise(self, size: float) -> None:
        rehearsing.add_noise(self._policy, size)

    async def load(self, snapshot: Snapshot) -> None:
        raise RunError("It was sent weights, but it generates from its own.")

    @activity("switching")
    async def start_generating(self, version: int) -> None:
        started = time.monotonic()
        torch.set_num_threads(self._threads)
        self._trainer.optimizer.move_state(self._idle_optimizer_device)
        if self._inference_copy:
            self._inference_copy.fill()
        if self._engine_factory:
            self._engine = self._engine_factory.build(version)
        else:
            torch.cuda.empty_cache()  # for the server that is about to wake
        self._switch_seconds = time.monotonic() - started

    @activity("switching")
    async def stop_generating(self) -> float:
        started = time.monotonic()
        recompute_seconds = 0.0
        if self._engine:
            forward_seconds = self._training_seconds / max(1, self._trained_tokens) / FORWARD_PASSES_PER_STEP
            recompute_seconds = self._engine.seconds_lost_by_closing(forward_seconds)
            self._engine.drop_cache()
            self._engine = None
            self._busy_since = None
        if self._inference_copy:
            self._inference_copy.empty()
        self._trainer.optimizer.move_state(self._policy.device)
        return self._switch_seconds + time.monotonic() - started + recompute_seconds

    def _prepare_colocation(self, place: WorkerPlacement, spec: TrainerSpec) -> EngineFactory | None:
        if not spec.engine:
            return None
        if self._policy.ranks.count == 1:
            return EngineFactory(self._policy, place, spec.engine)
        dtype = getattr(torch, place.dtype)
        share = inference_memory_share(
            self._policy,
            dtype,
            spec.engine.max_episode_tokens,
            persistent_bytes(spec.algorithm, spec.lora),
            place.neighbours_share,
            spec.colocated_share,
        )
        if place.gpus:
            place = replace(place, memory_share=share)
        self._inference_copy = InferenceCopy(self._policy, dtype, spec.lora)
        return EngineFactory(self._inference_copy.policy, place, spec.engine)

    def _write_checkpoint(self, state: SavedState, folder: Path) -> OSError | None:
        error = _disk_error_of(lambda: state.write(folder), folder, state.weights, *state.files.values())
        self._checkpoint_folder = None
        return error

    def _blocks_written(self) -> int:
        folder = self._checkpoint_folder  # read once, since the writer's thread may clear it
        if folder:
            with suppress(OSError):
                return sum(file.stat().st_blocks for file in folder.iterdir())
        return 0


def _load_policy(folder: Path, device: torch.device, dtype: torch.dtype, spec: TrainerSpec) -> Policy:
    weight_dtype = dtype if spec.lora else torch.float32  # only weights that are trained need fp32
    if spec.settings.ranks == 1:
        return Policy(folder, device, weight_dtype, spec.lora, spec.vision)
    from freewheel.model.sharded import ShardedPolicy  # FSDP is slow to import

    ranks = Ranks(spec.rank, spec.settings.mesh)
    ranks.connect(spec.address, device)
    return ShardedPolicy(folder, device, weight_dtype, spec.lora, ranks, dtype, spec.vision)


def _disk_error_of(
    write: Callable[[], None], folder: Path, *files: Mapping[str, torch.Tensor]
) -> OSError | None:
    """A full disk is returned, not raised: it must stop the run, where a crash would restart the trainer."""
    try:
        write()
    except OSError as error:
        return error
    except SafetensorError as error:
        # It has no errno. safetensors may have removed its partial file, so some space can be free again.
        largest_file = max(map(_size_in_bytes, files))
        if folder.is_dir() and shutil.disk_usage(folder).free < largest_file:
            return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return OSError(str(error))
    return None


def _size_in_bytes(tensors: Mapping[str, torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
