"""What Freewheel asks of an inference server. Each kind of server has its own routes and flags for it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from freewheel.config.sections.model import LoraSettings
from freewheel.config.sections.workers import InferenceSettings
from freewheel.engines.protocol import Completion, Request
from freewheel.engines.servers.experts import ExpertLayout
from freewheel.engines.servers.http import ConnectionPool
from freewheel.records import BroadcastInit

KEEP_ALIVE_SECONDS = "3600"
"""For a launched server. At its default of 5, a busy one can hang up just as a connection is used again."""
ServerChecksums: TypeAlias = dict[str, dict[str, str]]
"""For each of a server's ranks, a hash of each of its tensors, under the server's own names."""


@dataclass(frozen=True)
class ServerRequirements:
    """What a run needs of a server. It gives a launched one its flags, and a running one is checked by it."""

    settings: InferenceSettings
    model: Path
    max_episode_tokens: int
    dtype: str = "float32"
    on_cpu: bool = True
    memory_share: float = 1.0
    neighbours_share: float = 0.0
    """The share of its device's memory that other workers hold."""
    seed: int = 0
    lora: LoraSettings | None = None
    experts: ExpertLayout | None = None
    """Set if their routes are replayed."""
    is_tied: bool = False
    """Whether the model's head is its embeddings."""
    supports: bool = False
    """Whether it must return the tokens that top-k and top-p left to sample from."""
    broadcast: bool = False
    sleeps: bool = False
    """Whether it shares a trainer's device, and so must free its memory during training."""


@dataclass(frozen=True)
class ServerVersions:
    """What a running server is built on."""

    server: str
    torch: str | None
    """None if the server doesn't say."""


class ServerApi(ABC):
    """All that differs between inference servers: their flags, routes and message formats."""

    title: str
    """The server's name in messages."""
    tested_release: str
    """The release whose routes these are, as `release_of` gives it."""

    def __init__(self, connections: ConnectionPool, requirements: ServerRequirements) -> None:
        self.http = connections
        self.requirements = requirements
        self.adapter: str | None = None
        """The LoRA adapter that requests name."""
        self.ranks = 1
        """How many processes join a broadcast."""
        self._takes_priorities = False

    @abstractmethod
    def arguments(self, host: str, port: int) -> list[str]:
        """The command line after the program's name, to serve as `requirements` says."""

    @abstractmethod
    def environment(self) -> dict[str, str]:
        """Variables to launch it with."""

    @abstractmethod
    async def missing_flags(self) -> list[str]:
        """The flags that the running server lacks, and "no FLAG" for each that it must not have.

        This also sets `ranks` and notes optional features.
        """

    @abstractmethod
    async def versions(self) -> ServerVersions: ...

    async def prepare(self) -> None:
        """Make it ready to sample. One that another run left may be paused."""
        await self.resume()

    @abstractmethod
    async def progress(self) -> object:
        """A value that changes while it computes."""

    @abstractmethod
    async def sample(self, request_id: str, request: Request) -> tuple[Completion, set[str]]:
        """The completion, with no versions filled in, and the weight versions that the server reports."""

    @abstractmethod
    async def logprob(
        self, request_id: str, prompt: Sequence[int], token: int, temperature: float
    ) -> float | None:
        """The log-probability of `token` coming next. None if the request was aborted."""

    @abstractmethod
    async def abort(self, request_id: str) -> None: ...

    @abstractmethod
    async def abort_all(self) -> None:
        """Running requests return the tokens that they have. It misses a request that has yet to arrive."""

    @abstractmethod
    async def pause(self) -> None:
        """Stop computing and drop the prefix cache."""

    @abstractmethod
    async def resume(self) -> None: ...

    @abstractmethod
    async def load_folder(self, folder: str) -> None: ...

    @abstractmethod
    async def load_adapter(self, name: str, folder: str) -> None: ...

    @abstractmethod
    async def unload_adapter(self, name: str) -> None: ...

    @abstractmethod
    async def join_broadcast(self, broadcast_init: BroadcastInit) -> None:
        """Leave any earlier broadcast's group, and join this one's."""

    @abstractmethod
    async def receive_broadcast(self, broadcast_init: BroadcastInit) -> None:
        """Take every bucket of one broadcast."""

    @abstractmethod
    async def checksums(self) -> ServerChecksums: ...

    @abstractmethod
    async def rounds_weights(self) -> bool:
        """Whether it may lose a change that shows in bf16, since it quantises or holds fp16."""

    @abstractmethod
    async def set_version(self, version: str) -> None: ...

    @abstractmethod
    async def version(self) -> str: ...

    @abstractmethod
    async def sleep(self) -> None:
        """Free its device's memory."""

    @abstractmethod
    async def wake(self) -> None: ...


def routed_positions(request: Request, sampled: int) -> int:
    """How many tokens' routes are due. No layer has seen the last one that was sampled."""
    if request.routes_from is None or not sampled:
        return 0
    return len(request.prompt) + sampled - 1 - request.routes_from


def release_of(version: str) -> str:
    """The major and minor number: `2.13` of `2.13.0+cu130`."""
    return ".".join(version.split(".")[:2])


def command_line_flags(values: Mapping[str, object], switches: Mapping[str, object]) -> list[str]:
    """Each flag of `values` with its value, and then each of `switches` that is true."""
    words = []
    for flag, value in values.items():
        words += [flag, str(value)]
    return words + [flag for flag, is_on in switches.items() if is_on]
