"""The Ray actor that holds one resource bundle. It forks workers as one machine does, and relays for them.

So a worker is the same process everywhere, and a restart costs no new import of torch.

A node that is cut off can't be told to stop, and may still reach the shared folder or a tool's service. So
its workers run only under a lease that the controller keeps renewing. They are paused when that runs out,
and the controller reports them lost only after that.
"""

import asyncio
import math
import os
import signal
import time
import zlib
from collections import deque
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeAlias

from freewheel.runtime.local import LocalRuntime
from freewheel.runtime.logs import WorkerLogs
from freewheel.runtime.peers.repeatable import CallServer
from freewheel.runtime.protocol import Setup
from freewheel.runtime.ticks import TICK_SECONDS
from freewheel.runtime.worker import Worker

FILE_CHECKS = 10
SECONDS_BETWEEN_FILE_CHECKS = 0.3
UNSENT_OUTPUTS = 4096
BYTES_A_CALL = 2**20
"""The most that is relayed at once, so that on a slow link a large message doesn't hold up the lease."""
Output: TypeAlias = tuple[str, str, str]
"""The arguments of `WorkerLogs.on_output`."""


@cache
def code_fingerprint() -> int:
    checksum = 0
    for file in sorted(Path(__file__).parents[2].rglob("*.py")):
        checksum = zlib.crc32(file.read_bytes(), checksum)
    return checksum


class _Relay(Worker):
    """Passes a worker's bytes on without decoding them.

    A call whose connection broke is repeated, whether or not it had run. So each has an offset.
    """

    def __init__(self, name: str, pid: int) -> None:
        super().__init__(name, pid)
        self._received = bytearray()
        self._delivered = 0
        """How many bytes came before `_received`."""
        self._written = 0
        self._changed = asyncio.Event()
        self._is_paused = False
        self.death.add_done_callback(lambda _: self._changed.set())

    def data_received(self, data: bytes) -> None:
        self._received += data
        self._changed.set()

    def write(self, offset: int, data: bytes) -> None:
        if offset == self._written and not self.is_dead:
            self._written += len(data)
            self._transport.write(data)

    def set_paused(self, is_paused: bool) -> None:
        if is_paused != self._is_paused and not self.is_dead:
            self._is_paused = is_paused
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGSTOP if is_paused else signal.SIGCONT)

    async def read(self, offset: int) -> bytes:
        """Bytes are kept until a later call's `offset` shows that the controller has them."""
        if offset > self._delivered:
            del self._received[: offset - self._delivered]
            self._delivered = offset
        while not self._received and not self.is_dead:
            self._changed.clear()
            await self._changed.wait()
        return bytes(self._received[:BYTES_A_CALL])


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
    """Runs on the bundle's node. The controller calls it through an `ActorClient`.

    A call whose reply was lost is made again, so no call may start something a second time.
    """

    def __init__(self) -> None:
        self._is_open = False
        self._server: CallServer | None = None
        self._relays: dict[int, _Relay] = {}
        self._forks: dict[int, asyncio.Task[int]] = {}
        self._lease_ends_at = -math.inf

    async def open(self, setup: Setup, variables: dict[str, str], folder: str) -> tuple[str, int]:
        """Returns its node's address, and the fingerprint of the code that it runs."""
        from ray.util import get_node_ip_address

        if not self._is_open:
            os.environ.update(variables)
            with suppress(OSError):  # where the node has it, relative paths mean what they mean to the user
                os.chdir(folder)
            self._logs = _RelayedLogs()
            self._runtime = LocalRuntime(setup, self._logs)
            self._enforcing = asyncio.create_task(self._enforce_lease())
            self._is_open = True
        return get_node_ip_address(), code_fingerprint()

    async def listen(self, host: str, key: bytes) -> int:
        """Also take calls over direct connections, from whoever has `key`. Returns the port."""
        if not self._server:
            self._server = CallServer(self, host, key)
            self._serving = asyncio.create_task(self._server.run())
        return self._server.port

    async def raise_on_failure(self) -> None:
        """A direct connection can't tell a failed actor from a broken link. This call through Ray can."""
        await asyncio.shield(self._serving)

    async def ping(self) -> None:
        """Its reply shows that the actor and the connection to it are alive."""

    async def renew_lease(self, until: float) -> float:
        """Returns the node's clock, which `until` is measured by. So a renewal that was held up is void."""
        self._lease_ends_at = max(self._lease_ends_at, until)
        return time.monotonic()

    async def fork(self, request_id: int, name: str) -> int:
        """Returns the worker's pid."""
        if request_id not in self._forks:
            self._forks[request_id] = asyncio.create_task(self._fork(name))
        return await asyncio.shield(self._forks[request_id])

    async def write(self, pid: int, offset: int, data: bytes) -> None:
        if pid in self._relays:
            self._relays[pid].write(offset, data)

    async def read(self, pid: int, offset: int) -> bytes:
        """Empty once the worker has gone."""
        return await self._relays[pid].read(offset) if pid in self._relays else b""

    async def output(self) -> list[Output]:
        """What its workers have printed since the last call. It waits until there is something."""
        await self._logs.wait()
        return self._logs.take()

    async def stop(self, pid: int) -> None:
        if pid in self._relays:
            await self._runtime.stop(self._relays.pop(pid))

    async def stacks(self) -> dict[str, str]:
        return await self._runtime.stacks()

    async def reserve_port(self, host: str) -> int:
        return self._runtime.reserve_port(host)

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

    async def _fork(self, name: str) -> int:
        relay = await self._runtime.fork(name, _Relay)
        self._relays[relay.pid] = relay
        return relay.pid

    async def _enforce_lease(self) -> None:
        while True:
            for relay in self._relays.values():
                relay.set_paused(time.monotonic() > self._lease_ends_at)
            await asyncio.sleep(TICK_SECONDS)
