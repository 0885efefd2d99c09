"""The calls that move weights, and what publishing needs from the parts around it."""

from collections.abc import Sized
from typing import Protocol

from freewheel.engines.remote import GenerationApi
from freewheel.records import BroadcastInit, Snapshot, WeightChecksums
from freewheel.runtime.group import ClientGroup


class WeightSenderApi(Protocol):
    """The calls to a trainer's rank."""

    async def write_snapshot(self, snapshot: Snapshot) -> OSError | None:
        """Returns what kept it from being written."""

    async def checksums(self) -> WeightChecksums: ...

    async def open_broadcast(self, engine: str, engine_ranks: int, engine_host: str) -> BroadcastInit:
        """Create a group with that engine. Returns at once, with what the engine needs to join it."""

    async def broadcast(self, revision: int, engines: list[str]) -> dict[str, str]:
        """Send to those of `engines` that this rank has a group with. Returns the cause of each failure."""


class WeightReceiverApi(GenerationApi, Protocol):
    """The calls to an engine. Its `load` takes the broadcast."""

    async def broadcast_ranks(self) -> int:
        """How many of its processes join a broadcast."""

    async def join_broadcast(self, broadcast_init: BroadcastInit) -> None:
        """Leave any earlier group, and join this one."""


class WeightSource(Protocol):
    """A trainer that is restarted when it dies."""

    async def ready(self) -> ClientGroup[WeightSenderApi]:
        """Live ranks that hold the current version."""

    async def write_snapshot(self, snapshot: Snapshot) -> WeightChecksums:
        """Returns the checksums of what was written."""

    async def checksums(self) -> WeightChecksums: ...


class SnapshotConsumer(Protocol):
    """What wants a snapshot of some versions only, as evaluation does."""

    def due(self, step: int) -> Sized:
        """Empty unless it wants the weights of `step`."""

    def offer(self, snapshot: Snapshot) -> None: ...
