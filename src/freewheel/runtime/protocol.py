"""What a run asks of the place where its workers live."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from freewheel.network import Address
from freewheel.runtime.worker import Worker


@dataclass(frozen=True)
class ResourceBundle:
    """Cores and GPUs of one node, reserved for some workers. A single machine reserves nothing."""

    name: str
    cpus: int = 1
    gpus: int = 0
    packed: bool = False
    """The seats that have this set are put on as few nodes as can hold them."""


@dataclass(frozen=True)
class Setup:
    """How workers are made."""

    preload: Sequence[str] = ()
    """Modules to import once for all of them."""
    environment: Mapping[str, str] = field(default_factory=dict)
    server: str = "freewheel.runtime.serving:Server"


class Runtime(Protocol):
    workers: list[Worker]
    waiting_for_room: int
    """How many starts are waiting for a node, each within a limit of its own."""

    async def start(
        self, name: str, service: str, *args: Any, bundle: str = "", patient: bool = False
    ) -> Worker:
        """Start a worker that hosts `service`, given as `module:Class`. Calls queue until it is built.

        With no `bundle`, any will do. If its seat's node is gone, a `patient` one waits for another for ever.
        """

    async def stop(self, worker: Worker) -> None: ...

    async def stacks(self) -> dict[str, str]:
        """Where each thread of each worker is. It works on one that holds the GIL, not on a stopped one."""

    async def free_address(self, bundle: str) -> Address:
        """One that a worker in that seat can listen on, and the others can reach."""

    async def check_shared(self, folder: Path, what: str, *, is_written: bool) -> None:
        """Raises unless every worker sees the folder."""


OpenRuntime: TypeAlias = Callable[[Setup, Sequence[ResourceBundle]], AbstractAsyncContextManager[Runtime]]
