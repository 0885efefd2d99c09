"""What each of a trainer's ranks hosts. The controller never imports this module, since it needs torch."""

import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError

from freewheel.commands.plan.memory import resting_bytes
from freewheel.model.policy import Policy
from freewheel.model.ranks import Ranks
from freewheel.network import address_toward
from freewheel.records import BroadcastInit, Snapshot, StepRecord, StepResult, Trace
from freewheel.runtime.memory import release_freed_memory
from freewheel.runtime.spans import activity
from freewheel.trainer.trainer import Trainer
from freewheel.weight_sync.broadcast import Sender
from freewheel.weight_sync.flat_file import FlatFiles
from freewheel.weight_sync.inference_copy import InferenceCopy, room_to_lend
from freewheel.weight_sync.stamp import write_stamp
from freewheel.workers.placement import WorkerPlacement
from freewheel.workers.services.engine import EngineRecipe, Generating
from freewheel.workers.specs import TrainerSpec


class TrainerService(Generating):
    """Given `job.engine` it generates while lent: from its live weights, or if it is sharded from a copy."""

    out_of_memory_advice = (
        "Lower trainer.micro_batch_tokens, set trainer.activation_checkpointing, "
        "or raise trainer.workers to shard it over more devices."
    )

    def __init__(self, folder: Path, place: WorkerPlacement, job: TrainerSpec) -> None:
        super().__init__(place)
        torch.set_num_threads(place.threads)
        if job.broadcast and job.broadcast.kind == "sglang":
            os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")  # as SGLang does, and both sides must agree
        dtype, self._snapshot_dtype = getattr(torch, place.dtype), getattr(torch, job.snapshot_dtype)
        self._policy = policy = _open_policy(folder, torch.device(place.device), dtype, job)
        self._trainer = Trainer(policy, job.settings, job.algorithm, dtype, job.algorithm_inputs)
        self._flat_files = FlatFiles(policy, self._snapshot_dtype)
        self._sender = Sender(policy, self._snapshot_dtype, job.broadcast) if job.broadcast else None
        self._copy: InferenceCopy | None = None
        if job.engine and policy.ranks.count > 1:
            resting = resting_bytes(job.algorithm, job.lora)
            share = room_to_lend(
                policy, dtype, job.engine.longest, resting, place.neighbours_share, job.lent_share
            )
            place = replace(place, memory_share=share) if place.gpus else place
            self._copy = InferenceCopy(policy, dtype, job.lora)
        generator = self._copy.policy if self._copy else policy
        self._engine_recipe = EngineRecipe.of(generator, place, job.engine) if job.engine else None
        self._resting_device = torch.device("cpu") if job.settings.offload_optimizer else policy.device
        self._threads = place.threads
        self._lending_seconds = self._training_seconds = self._trained_tokens = 0.0
        self._writer, self._writing_to = ThreadPoolExecutor(1), list[Path]()
        release_freed_memory()

    @property
    def costs(self) -> dict[str, float]:
        tokens = self._trained_tokens
        return super().costs | ({"train_seconds": self._training_seconds / tokens} if tokens else {})

    @property
    def progress(self) -> int:
        written = 0
        with suppress(OSError):
            written = sum(file.stat().st_blocks for folder in self._writing_to for file in folder.iterdir())
        return (
            super().progress
            + self._trainer.passes
            + written
            + (self._sender.buckets_sent if self._sender else 0)
        )

    @activity("checkpointing")
    def restore(self, checkpoint: Path) -> None:
        self._trainer.restore(checkpoint)
        release_freed_memory()

    def logprobs(self, trace: Trace, temperature: float) -> list[float]:
        return self._trainer.score(trace, temperature)

    @activity("training")
    def step(self, record: StepRecord, traces: Sequence[Sequence[Trace]]) -> StepResult:
        """Only the first rank is given the traces."""
        started = self._clock()
        result = self._trainer.step(record, self._policy.ranks.from_first(traces))
        self._training_seconds += self._clock() - started
        self._trained_tokens += result.packed_tokens / self._policy.ranks.count
        return result

    @activity("syncing")
    def write_snapshot(self, snapshot: Snapshot) -> OSError | None:
        """Returns what kept it from being written."""
        if snapshot.transport == "memory":
            self._flat_files.write(snapshot.path, snapshot.revision)
            return None
        weights, folder = self._policy.copy_weights(self._snapshot_dtype), Path(snapshot.path)
        return _failure_of(self._policy.save, folder, weights) or _failure_of(
            write_stamp, folder, snapshot.revision
        )

    def invite(self, engine: str, ranks: int, toward: str) -> BroadcastInit:
        assert self._sender is not None
        return self._sender.invite(engine, ranks, address_toward(toward))

    @activity("syncing")
    def broadcast(self, revision: int, engines: list[str]) -> dict[str, str]:
        assert self._sender is not None
        return self._sender.send(revision, engines)

    @activity("checkpointing")
    def save_checkpoint(self, folder: Path) -> Future[OSError | None]:
        """Only the copying holds up the next call. The answer is what kept it from being written."""
        self._writing_to = [folder]
        writing = self._writer.submit(_failure_of, self._trainer.copy_state().write, folder)
        writing.add_done_callback(lambda _: self._writing_to.clear())
        return writing

    def save_policy(self, folder: Path) -> None:
        self._policy.save(folder)

    @activity("switching")
    def lend(self, version: int) -> None:
        started = time.monotonic()
        torch.set_num_threads(self._threads)
        self._trainer.optimizer.move_state(self._resting_device)
        if self._copy:
            self._copy.fill()
        if self._engine_recipe:
            self._engine = self._engine_recipe.build(version)
        else:
            torch.cuda.empty_cache()  # for the server that is about to wake
        self._lending_seconds = time.monotonic() - started

    @activity("switching")
    def reclaim(self) -> float:
        """Hand the requests back and free the cache. Returns the seconds that the round trip has cost."""
        started, recomputing = time.monotonic(), 0.0
        if self._engine:
            # A backward pass costs two forward ones.
            forward_seconds = self._training_seconds / max(1, self._trained_tokens) / 3
            recomputing = self._engine.seconds_lost_by_closing(forward_seconds)
            self._engine.drop_cache()
            self._engine = self._busy_since = None
        if self._copy:
            self._copy.empty()
        self._trainer.optimizer.move_state(self._policy.device)
        return self._lending_seconds + time.monotonic() - started + recomputing


def _open_policy(folder: Path, device: torch.device, dtype: torch.dtype, job: TrainerSpec) -> Policy:
    kept_in = dtype if job.lora else torch.float32  # only weights that are trained need fp32
    if job.settings.ranks == 1:
        return Policy(folder, device, kept_in, job.lora)
    from freewheel.model.sharded import ShardedPolicy  # FSDP is slow to import

    (ranks := Ranks(job.rank, job.settings.ranks)).connect(job.address, device)
    return ShardedPolicy(folder, device, kept_in, job.lora, ranks, dtype)


def _failure_of(write: Callable[..., None], *arguments: object) -> OSError | None:
    try:
        write(*arguments)
    except OSError as error:
        return error
    except SafetensorError as error:
        number = re.search(r"os error (\d+)", str(error))
        return OSError(int(number[1]), os.strerror(int(number[1]))) if number else OSError(str(error))
    return None
