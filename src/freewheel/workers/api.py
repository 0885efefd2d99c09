"""Every call that the controller makes to a trainer, an engine, a teacher or the set-up worker."""

from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple, Protocol

from freewheel.config.mesh import Axis
from freewheel.config.sections.model import TinySettings
from freewheel.engines.protocol import Request
from freewheel.engines.remote import GenerationApi
from freewheel.engines.servers.api import ServerVersions
from freewheel.network import Address
from freewheel.records import FileLocation, StepRecord, StepResult, TeacherScores, Trace, TraceOutline
from freewheel.runtime.service import Callback, ServiceType
from freewheel.trainer.shares import Traces
from freewheel.weight_sync.protocol import WeightReceiverApi, WeightSenderApi
from freewheel.workers.placement import Hardware, WorkerPlacement
from freewheel.workers.specs import EngineSpec, TeacherSpec, TrainerSpec


class FiledBatch(NamedTuple):
    """A step whose episodes are in rollout workers' files. It has an entry for each episode of `record`."""

    run: Path
    record: StepRecord
    outlines: list[list[TraceOutline]]
    locations: list[tuple[FileLocation, int] | None]
    """Where its tree is, and its position in that tree. None if the controller has its traces."""


class TrainerApi(GenerationApi, WeightSenderApi, Protocol):
    """One rank of a trainer. All ranks must get these calls in the same order."""

    async def step(self, record: StepRecord, share: Traces) -> StepResult:
        """`share` is this rank's, from `split_batch`."""

    async def step_from_files(self, pickled_batch: bytes, sent: dict[int, list[Trace]]) -> StepResult:
        """The rank reads its share of a `FiledBatch`. `sent` has, by index, those that are in no file."""

    async def logprobs(self, trace: Trace, temperature: float) -> list[float]: ...

    async def score_as_teacher(self, traces: Sequence[Trace], spec: TeacherSpec) -> list[TeacherScores]: ...

    async def notices(self) -> dict[str, str]: ...

    async def restore(self, checkpoint: Path) -> None: ...

    def save_checkpoint(self, folder: Path) -> Future[OSError | None]:
        """Only the copying delays the next call. The result is the error, if writing failed."""

    async def save_policy(self, folder: Path) -> None: ...

    async def try_collectives(self, axis: Axis) -> float:
        """For a rehearsal. Returns the bytes per second of an all-reduce."""

    async def add_noise(self, size: float) -> None:
        """For a rehearsal: spoil the weights, by this share of their size."""

    async def start_generating(self, version: int) -> None:
        """Free what memory it can, and serve requests if it was started with an engine."""

    async def stop_generating(self) -> float:
        """Abort its requests and free the cache. Returns the seconds that switching to and fro has cost."""


class EngineApi(WeightReceiverApi, Protocol):
    """An engine or an evaluator, embedded or a server."""

    async def set_threads(self, count: int) -> None: ...


class ServerEngineApi(EngineApi, Protocol):
    """The worker in front of a vLLM or SGLang server."""

    async def versions(self) -> ServerVersions: ...

    async def sleep(self) -> None:
        """Abort its requests and free its device. The next `load` wakes it."""


class NewTokens(NamedTuple):
    """What one step of the engine sampled for one request."""

    request_id: int
    tokens: list[int]
    prefilled: int
    """How many of its prompt's tokens no cache held."""


class StreamingEngineApi(GenerationApi, Protocol):
    """An embedded engine that reports tokens to a callback, step by step."""

    async def stream(self, request_id: int, request: Request) -> None:
        """Begin a request. It ends with a stop token, at its `max_tokens`, or with `cancel`."""


class TeacherApi(Protocol):
    """A frozen model that scores the policy's tokens."""

    async def score(self, traces: Sequence[Trace]) -> list[TeacherScores]:
        """Each trace has a turn. What they share is computed once."""


class ModelToolsApi(Protocol):
    """Small jobs that need torch."""

    async def hardware(self) -> Hardware: ...

    async def build_tiny(self, folder: Path, shape: TinySettings, seed: int, has_experts: bool) -> None: ...

    async def merge(self, adapters: Path, destination: Path) -> None: ...


class NodeProbeApi(Protocol):
    """What a rehearsal asks of a node."""

    async def versions(self) -> dict[str, str]:
        """Empty for a package that is not installed."""

    async def write(self, file: Path) -> OSError | None: ...

    async def listen(self, host: str) -> int:
        """Returns the port."""

    async def connect(self, peers: list[Address]) -> list[str]:
        """Returns those that it can't reach, each with the reason."""


TRAINER: ServiceType[[Path, WorkerPlacement, TrainerSpec], TrainerApi] = ServiceType(
    "freewheel.workers.services.trainer:TrainerService"
)
EMBEDDED_ENGINE: ServiceType[[Path, WorkerPlacement, EngineSpec], EngineApi] = ServiceType(
    "freewheel.workers.services.engine:EngineService"
)
SERVER_ENGINE: ServiceType[[Path, WorkerPlacement, EngineSpec], ServerEngineApi] = ServiceType(
    "freewheel.workers.services.server:ServerService"
)
STREAMING_ENGINE: ServiceType[
    [Path, WorkerPlacement, EngineSpec, Callback[[list[NewTokens]]]], StreamingEngineApi
] = ServiceType("freewheel.workers.services.streaming:StreamingEngineService")
TEACHER: ServiceType[[Path, WorkerPlacement, TeacherSpec], TeacherApi] = ServiceType(
    "freewheel.workers.services.teacher:TeacherService"
)
MODEL_TOOLS: ServiceType[[], ModelToolsApi] = ServiceType(
    "freewheel.workers.services.model_tools:ModelToolsService"
)
NODE_PROBE: ServiceType[[], NodeProbeApi] = ServiceType(
    "freewheel.workers.services.node_probe:NodeProbeService"
)
