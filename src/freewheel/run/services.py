"""What the worker processes host. The controller never imports this module, since it needs torch."""

from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

import torch

from freewheel.engines.embedded.budget import cache_capacity
from freewheel.engines.embedded.engine import EmbeddedEngine
from freewheel.engines.protocol import Completion, Request
from freewheel.model.policy import Policy
from freewheel.model.tiny import save_tiny_weights
from freewheel.recipe.algorithm import AlgorithmSettings
from freewheel.recipe.model import TinySettings
from freewheel.recipe.workers import EngineSettings, EvaluatorSettings, TrainerSettings
from freewheel.records import Snapshot, StepRecord, StepResult, Trace
from freewheel.run.placement import Hardware, Place, usable_cores
from freewheel.runtime.memory import release_freed_memory
from freewheel.runtime.serving import Service
from freewheel.trainer.trainer import Trainer
from freewheel.weights.flat_file import FlatFiles


class Errands(Service):
    """Small jobs that need torch."""

    def hardware(self) -> Hardware:
        return Hardware(usable_cores(), torch.cuda.device_count())

    def build_tiny(self, folder: Path, shape: TinySettings, seed: int) -> None:
        save_tiny_weights(folder, shape, seed)


class TrainerService(Service):
    def __init__(
        self,
        folder: Path,
        place: Place,
        settings: TrainerSettings,
        algorithm: AlgorithmSettings | None,
        snapshot_dtype: str,
    ) -> None:
        torch.set_num_threads(place.threads)
        policy = Policy(folder, torch.device(place.device), torch.float32)
        self._trainer = Trainer(policy, settings, algorithm, getattr(torch, place.dtype))
        self._snapshots = FlatFiles(policy, getattr(torch, snapshot_dtype))
        release_freed_memory()

    def step(self, record: StepRecord, traces: Sequence[Sequence[Trace]]) -> StepResult:
        return self._trainer.step(record, traces)

    def write_snapshot(self, path: str) -> None:
        self._snapshots.write(path)

    def save_checkpoint(self, folder: Path) -> None:
        self._trainer.save(folder)

    def save_policy(self, folder: Path) -> None:
        self._trainer.policy.save(folder)


class EngineService(Service):
    def __init__(
        self,
        folder: Path,
        place: Place,
        settings: EngineSettings,
        longest: int,
        seed: int,
        snapshot_dtype: str,
    ) -> None:
        torch.set_num_threads(place.threads)
        policy = Policy(folder, torch.device(place.device), getattr(torch, place.dtype))
        section = "evaluator" if isinstance(settings, EvaluatorSettings) else "engine"
        capacity = cache_capacity(policy, settings.cache_gb, place.memory_share, longest, section)
        self._engine = EmbeddedEngine(policy, settings, capacity, seed)
        self._snapshots = FlatFiles(policy, getattr(torch, snapshot_dtype))
        self._revision: int | None = None

    @property
    def busy(self) -> bool:
        return self._engine.busy

    def work(self) -> None:
        self._engine.step()

    def generate(self, ticket: int, request: Request) -> Future[Completion]:
        answer: Future[Completion] = Future()
        self._engine.submit(ticket, request, answer.set_result)
        return answer

    def score(
        self, ticket: int, tokens: Sequence[int], count: int, temperature: float
    ) -> Future[list[float]]:
        answer: Future[list[float]] = Future()
        self._engine.submit_scoring(
            ticket, tokens, count, temperature, lambda done: answer.set_result(done.logprobs)
        )
        return answer

    def cancel(self, ticket: int) -> None:
        self._engine.abort(ticket)

    def load(self, snapshot: Snapshot) -> None:
        if snapshot.revision != self._revision:
            self._engine.drop_cache()
            self._snapshots.read(snapshot.path)
        if self._revision is None:
            release_freed_memory()  # that of the weights it started with
        self._revision, self._engine.version = snapshot.revision, snapshot.version

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(count)
