"""The Ray actor that holds one resource bundle. It forks workers as one machine does, and relays for them.

So a worker is the same process everywhere, a restart costs no new import of torch, and the only traffic
between the controller and a node is Ray's own.
"""

import asyncio
import os
import time
import zlib
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Concatenate, TypeAlias

from freewheel.network import free_port
from freewheel.runtime.local import LocalRuntime
from freewheel.runtime.logs import WorkerLogs
from freewheel.runtime.protocol import Setup
from freewheel.runtime.service import Params, Result
from freewheel.runtime.worker import Worker

FILE_CHECKS = 10
SECONDS_BETWEEN_FILE_CHECKS = 0.3
UNSENT_OUTPUTS = 4096
Output: TypeAlias = tuple[str, str, str]
"""The arguments of `WorkerLogs.on_output`."""


@cache
def code_fingerprint() -> int:
    checksum = 0
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        checksum = zlib.crc32(file.read_bytes(), checksum)
    return checksum


class _Relay(Worker):
    """Passes a worker's bytes on without decoding them."""

    def __init__(self, name: str, pid: int) -> None:
        super().__init__(name, pid)
        self._received = bytearray()
        self._changed = asyncio.Event()
        self.death.add_done_callback(lambda _: self._changed.set())

    def data_received(self, data: bytes) -> None:
        self._received += data
        self._changed.set()

    def write(self, data: bytes) -> None:
        if not self.is_dead:
            self._transport.write(data)

    async def read(self) -> bytes:
        while not self._received and not self.is_dead:
            self._changed.clear()
            await self._changed.wait()
        data = bytes(self._received)
        self._received.clear()
        return data


class _RelayedLogs(WorkerLogs):
    """Holds the output of an actor's workers until the controller asks for it."""

    def __init__(self) -> None:
        super().__init__()
        self._unsent: deque[Output] = deque(maxlen=UNSENT_OUTPUTS)
        self._has_unsent = asyncio.Event()

    def on_output(self, name: str, process: str, text: str) -> None:
        self._unsent.append((name, process, text))
        self._has_unsent.set()

    async def wait(self) -> None:
        await self._has_unsent.wait()

    def take(self) -> list[Output]:
        outputs = list(self._unsent)
        self._unsent.clear()
        self._has_unsent.clear()
        return outputs


class RayActor:
    """Runs on the bundle's node. The controller calls it through an `ActorClient`."""

    async def open(self, setup: Setup, variables: dict[str, str], folder: str) -> tuple[str, int]:
        """Returns its node's address, and the fingerprint of the code that it runs."""
        from ray.util import get_node_ip_address

        os.environ.update(variables)
        with suppress(OSError):  # where the node has it, relative paths mean what they mean to the user
            os.chdir(folder)
        self._logs = _RelayedLogs()
        self._runtime = LocalRuntime(setup, self._logs)
        self._relays: dict[int, _Relay] = {}
        return get_node_ip_address(), code_fingerprint()

    async def clock(self) -> float:
        return time.monotonic()

    async def fork(self, name: str) -> int:
        relay = await self._runtime.fork(name, _Relay)
        self._relays[relay.pid] = relay
        return relay.pid

    async def write(self, pid: int, data: bytes) -> None:
        if pid in self._relays:
            self._relays[pid].write(data)

    async def read(self, pid: int) -> bytes:
        """Empty once the worker has gone."""
        return await self._relays[pid].read() if pid in self._relays else b""

    async def output(self) -> list[Output]:
        """What its workers have printed since the last call. It waits until there is something."""
        await self._logs.wait()
        return self._logs.take()

    async def stop(self, pid: int) -> None:
        if pid in self._relays:
            await self._runtime.stop(self._relays.pop(pid))

    async def stacks(self) -> dict[str, str]:
        return await self._runtime.stacks()

    async def free_port(self, host: str) -> int:
        return free_port(host)

    async def sees(self, files: list[Path]) -> bool:
        for _ in range(FILE_CHECKS):  # a network file system may be a moment behind
            if all(map(os.path.exists, files)):
                return True
            await asyncio.sleep(SECONDS_BETWEEN_FILE_CHECKS)
        return False

    async def close(self) -> list[Output]:
        """Returns the last that its workers printed."""
        await self._runtime.__aexit__()
        return self._logs.take()


class ActorClient:
    """Wraps Ray's untyped handle of a `RayActor`, so that mypy checks the calls to it."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle

    def call(
        self,
        method: Callable[Concatenate[RayActor, Params], Awaitable[Result]],
        /,
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> Awaitable[Result]:
        reference: Awaitable[Result] = getattr(self.handle, method.__name__).remote(*args, **kwargs)
        return reference
