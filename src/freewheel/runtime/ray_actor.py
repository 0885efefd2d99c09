"""The Ray actor that holds one resource bundle. It forks workers as one machine does, and relays for them.

So a worker is the same process everywhere, a restart costs no new import of torch, and the only traffic
between the controller and a node is Ray's own.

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
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Concatenate, TypeAlias

from freewheel.network import free_port
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.local import LocalRuntime
from freewheel.runtime.logs import WorkerLogs
from freewheel.runtime.protocol import Setup
from freewheel.runtime.service import Params, Result
from freewheel.runtime.ticks import TICK_SECONDS, wait_until_unchanged
from freewheel.runtime.worker import Contact, NodeLost, Worker, WorkerDied

FILE_CHECKS = 10
SECONDS_BETWEEN_FILE_CHECKS = 0.3
UNSENT_OUTPUTS = 4096
LEASE_SECONDS = 10.0
RENEWAL_SECONDS = 2.0
ROUND_TRIP_SECONDS = 1.0
"""A renewal that takes longer is late."""
PAUSING_SECONDS = 2.0
"""How long a busy node gets to pause its workers."""
Output: TypeAlias = tuple[str, str, str]
"""The arguments of `WorkerLogs.on_output`."""


@cache
def code_fingerprint() -> int:
    checksum = 0
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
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
        return bytes(self._received)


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
        self._lease_ends_at = -math.inf
        self._enforcing = asyncio.create_task(self._enforce_lease())
        return get_node_ip_address(), code_fingerprint()

    async def renew_lease(self, until: float) -> float:
        """Returns the node's clock, which `until` is measured by. So a renewal that was held up is void."""
        self._lease_ends_at = max(self._lease_ends_at, until)
        return time.monotonic()

    async def fork(self, name: str) -> int:
        relay = await self._runtime.fork(name, _Relay)
        self._relays[relay.pid] = relay
        return relay.pid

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

    async def _enforce_lease(self) -> None:
        while True:
            for relay in self._relays.values():
                relay.set_paused(time.monotonic() > self._lease_ends_at)
            await asyncio.sleep(TICK_SECONDS)


class ActorClient:
    """The controller's end of a `RayActor`. It wraps Ray's untyped handle, so that mypy checks the calls."""

    def __init__(self, handle: Any, ray: Any) -> None:
        self.handle = handle
        self.host = ""
        self.contact = Contact(RENEWAL_SECONDS + ROUND_TRIP_SECONDS)
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Resolves to what has happened to its workers, once none of them can be running."""
        self._ray_errors = ray.exceptions
        self._node_time = -math.inf
        self._has_failed = asyncio.Event()
        self._cause = ""

    async def call(
        self,
        method: Callable[Concatenate[RayActor, Params], Awaitable[Result]],
        /,
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> Result:
        """Ray drops a connection that has been silent for 20 s. The call is then made again."""
        while True:
            # Ray's own retries would print a warning for each call to an actor that we have killed.
            with suppress(self._ray_errors.ActorUnavailableError):
                result: Result = await getattr(self.handle, method.__name__).remote(*args, **kwargs)
                return result
            await asyncio.sleep(ROUND_TRIP_SECONDS)

    async def unless_lost(self, pending: Awaitable[Result]) -> Result:
        """Await calls to the actor. If it fails or goes silent, this raises `NodeLost` once it is `lost`."""
        reply = asyncio.ensure_future(pending)
        try:
            outcomes: list[asyncio.Future[Any]] = [reply, self.lost]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            if reply.done():
                return reply.result()
        except WorkerDied as error:  # which Ray wraps in one of its own
            raise WorkerDied(f"On {self.host}: {getattr(error, 'cause', error)}") from None
        except self._ray_errors.RayError:
            self._fail(f"was lost with its actor or its node, {self.host}")
        finally:
            reply.cancel()
        raise NodeLost(await asyncio.shield(self.lost))

    async def renew_lease(self) -> float:
        """Returns the node's clock."""
        self._node_time = await self.call(RayActor.renew_lease, self._node_time + LEASE_SECONDS)
        self.contact.note_answer()
        return self._node_time

    async def keep_lease(self, timeout: float) -> None:
        """Returns once the actor is `lost`, because it failed or gave no answer for `timeout` seconds."""
        beside = [self.unless_lost(self._keep_renewing()), self._fail_on_silence(timeout)]
        await run_concurrently(self._has_failed.wait(), beside=beside)
        # The last renewal counted from a reading of the node's clock that is older than its last answer.
        await asyncio.sleep(self.contact.answered_at + LEASE_SECONDS + PAUSING_SECONDS - time.monotonic())
        self.lost.set_result(self._cause)

    async def _keep_renewing(self) -> None:
        while True:
            granted_from = self._node_time
            node_time = await self.renew_lease()
            if node_time - granted_from < LEASE_SECONDS / 2:  # else the workers need another at once
                await asyncio.sleep(RENEWAL_SECONDS)

    async def _fail_on_silence(self, seconds: float) -> None:
        await wait_until_unchanged(lambda: self.contact.answered_at, seconds)
        self._fail(f"was given up: its node, {self.host}, did not answer for {seconds:g} s (cluster.timeout)")

    def _fail(self, cause: str) -> None:
        self._cause = self._cause or cause
        self._has_failed.set()
