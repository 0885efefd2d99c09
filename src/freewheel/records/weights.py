"""What engines are told about the policy's weights."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Transport: TypeAlias = Literal["memory", "disk", "broadcast"]


@dataclass(frozen=True)
class WeightChecksums:
    """A checksum of each of the trainer's trainable tensors, by which engines verify a sync."""

    sent: dict[str, int]
    """In the dtype that they are sent in."""
    rounded: dict[str, int]
    """In bf16. A tensor that has changed here has changed for every engine."""
    at_start: dict[str, int]
    """As `rounded`, for the folder that the trainer and the engines were started from."""


@dataclass(frozen=True)
class Snapshot:
    """Where engines find one version of the policy's weights."""

    version: int
    path: str
    revision: int
    """The last version at which the weights changed. It is behind `version` after a step with no update, and
    tells an engine that it has nothing to load."""
    keeps_cache: bool = False
    """Whether engines go on from keys and values that older weights computed."""
    transport: Transport = "memory"
    checksums: WeightChecksums | None = field(default=None, compare=False, repr=False)
    """None for weights that come from no trainer."""


@dataclass(frozen=True)
class BroadcastInit:
    """All that an engine needs to join a trainer's broadcast."""

    size: int
    """The size of the process group: the sender, which is rank 0, and the engine's own ranks."""
    backend: Literal["gloo", "nccl"]
    dtype: str
    buckets: list[list[tuple[str, tuple[int, ...]]]]
    """The names and shapes of the tensors that lie end to end in each bucket."""
    name: str = ""
    address: tuple[str, int] = ("", 0)
    nccl_id: bytes = b""
    """vLLM joins the group by this id, and other engines at `address`."""
