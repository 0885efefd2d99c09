"""What Freewheel asks of an inference server. Each kind says it in its own routes and flags."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from freewheel.config.sections.model import LoraSettings
from freewheel.config.sections.workers import InferenceSettings
from freewheel.engines.protocol import Completion, Request
from freewheel.engines.servers.http import Connections
from freewheel.records import BroadcastInit


@dataclass(frozen=True)
class Experts:
    """The shape of a mixture's routes."""

    count: int
    per_token: int
    layers: int
    routed_layers: list[int]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Experts | None":
        count = next(
            filter(None, map(config.get, ("num_experts", "num_local_experts", "n_routed_experts"))), 0
        )
        if not count:
            return None
        layers, period = config["num_hidden_layers"], config.get("decoder_sparse_step") or 1
        routed = [
            layer
            for layer in range(config.get("first_k_dense_replace") or 0, layers)
            if layer not in (config.get("mlp_only_layers") or ()) and (layer + 1) % period == 0
        ]
        return cls(count, config["num_experts_per_tok"], layers, routed)

    @property
    def row_bytes(self) -> int:
        return len(self.routed_layers) * self.per_token * (1 if self.count <= 256 else 2)

    def as_routes(self, chosen_TLK: NDArray[Any]) -> bytes:
        """In the trainer's form. A server lists dense layers too, and experts in any order."""
        if chosen_TLK.shape[1] == self.layers:
            chosen_TLK = chosen_TLK[:, self.routed_layers]
        return np.sort(chosen_TLK).astype(np.uint8 if self.count <= 256 else np.int16).tobytes()


@dataclass(frozen=True)
class ServerRequirements:
    """What a run wants of a server."""

    settings: InferenceSettings
    model: Path
    max_episode_tokens: int
    dtype: str = "float32"
    on_cpu: bool = True
    memory_share: float = 1.0
    neighbours_share: float = 0.0
    seed: int = 0
    lora: LoraSettings | None = None
    experts: Experts | None = None
    """Set if their routes are replayed."""
    is_tied: bool = False
    """Whether the model's head is its embeddings."""
    supports: bool = False
    broadcast: bool = False
    sleeps: bool = False


class ServerApi(ABC):
    title: str

    def __init__(self, connections: Connections, requirements: ServerRequirements) -> None:
        self.http, self.requirements = connections, requirements
        self.adapter: str | None = None
        """The LoRA adapter that requests name."""
        self.ranks = 1
        """How many processes join a broadcast."""
        self._takes_priorities = False

    @abstractmethod
    def arguments(self, host: str, port: int) -> list[str]:
        """For its program, to serve as `requirements` says."""

    @abstractmethod
    def environment(self) -> dict[str, str]: ...

    @abstractmethod
    async def missing_flags(self) -> list[str]:
        """Those that the running server lacks. This also learns what it can do."""

    async def begin(self) -> None:
        """Make it ready to sample. One that another run left may be paused."""
        await self.resume()

    @abstractmethod
    async def progress(self) -> object:
        """A value that changes while it computes."""

    @abstractmethod
    async def sample(self, id: str, request: Request) -> tuple[Completion, set[str]]:
        """With no versions filled in, and the names of the weights that the server says it used."""

    @abstractmethod
    async def logprob(self, id: str, prompt: Sequence[int], token: int, temperature: float) -> float | None:
        """Of `token` coming next. None if the request was aborted."""

    @abstractmethod
    async def abort(self, id: str) -> None: ...

    @abstractmethod
    async def abort_all(self) -> None:
        """Their answers then come with what they have. It misses one that has yet to arrive."""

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
    async def join(self, broadcast_init: BroadcastInit) -> None:
        """Leave any earlier broadcast's group, and join this one's."""

    @abstractmethod
    async def receive(self, broadcast_init: BroadcastInit) -> None:
        """Take every bucket of one broadcast."""

    @abstractmethod
    async def set_version(self, version: str) -> None: ...

    @abstractmethod
    async def version(self) -> str: ...

    @abstractmethod
    async def sleep(self) -> None:
        """Give its device's memory up."""

    @abstractmethod
    async def wake(self) -> None: ...
