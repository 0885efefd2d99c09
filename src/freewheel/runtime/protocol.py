"""What a run needs from the place where its workers run: this machine, or a Ray cluster."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeAlias

from freewheel.network import LOOPBACK, Address
from freewheel.runtime.logs import WorkerLogs
from freewheel.runtime.service import Api, ServiceSpec
from freewheel.runtime.worker import Client, Worker


@dataclass(frozen=True)
class ResourceBundle:
    """Cores and GPUs of one node, reserved for some workers. A single machine reserves nothing."""

    name: str
    cpus: int = 1
    gpus: int = 0
    packed: bool = False
    """The bundles that have this set are put on as few nodes as can hold them."""


@dataclass(frozen=True)
class Setup:
    """What all the workers of one runtime start with, since they are forked from one process."""

    preload: Sequence[str] = ()
    """Modules to import once for all of them."""
    environment: Mapping[str, str] = field(default_factory=dict)


class Runtime(Protocol):
    """Starts and stops workers, so that no other code depends on where they run."""

    workers: list[Worker]
    logs: WorkerLogs
    waiting_for_node: int
    """How many starts are waiting for a node, each within a time limit of its own."""

    async def start(
        self, name: str, service: ServiceSpec[Api], *, bundle: str = "", wait_forever: bool = False
    ) -> Client[Api]:
        """Start a worker. Calls to it queue until its service has started.

        With no `bundle`, any will do. If the bundle's node is gone, this waits for another: within a time
        limit, unless `wait_forever` is set.
        """

    async def stop(self, worker: Worker) -> None:
        """Kill the worker, and return once it is gone."""

    async def stacks(self) -> dict[str, str]:
        """Where each thread of each worker is. It works on one that holds the GIL, not on a stopped one."""

    async def reserve_address(self, bundle: str, peer: str = LOOPBACK) -> Address:
        """An address for a worker in that bundle to listen on. It stays reserved until the runtime closes.

        The other workers can reach it, and so can the host `peer`.
        """

    async def check_shared(self, folder: Path, what: str, *, is_written: bool) -> None:
        """Raises unless every worker sees the folder."""


OpenRuntime: TypeAlias = Callable[[Setup, Sequence[ResourceBundle]], AbstractAsyncContextManager[Runtime]]
