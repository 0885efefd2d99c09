"""The controller's end of a `RayActor`: its calls, its lease, and when it counts as lost.

A call through Ray costs the controller several times what one over a socket does. So the frequent calls,
which relay bytes and renew the lease, can go over a direct connection instead. They share it, so that an
answered renewal shows that the workers' messages get through as well.
"""

import asyncio
import math
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Concatenate

from freewheel.errors import InputError
from freewheel.network import raise_open_file_limit
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.peers.handshake import new_key
from freewheel.runtime.peers.repeatable import RepeatingCaller
from freewheel.runtime.ray.actor import RayActor
from freewheel.runtime.service import Params, Result
from freewheel.runtime.ticks import wait_until_unchanged
from freewheel.runtime.worker import Contact, NodeLost, WorkerDied

LEASE_SECONDS = 10.0
RENEWAL_SECONDS = 2.0
ROUND_TRIP_SECONDS = 1.0
"""A renewal that takes longer is late."""
PAUSING_SECONDS = 2.0
"""How long a busy node gets to pause its workers."""
OPEN_PORTS = (
    "With rollout workers, nodes must be able to connect to each other on any port. "
    "Open the firewall between them, or set rollout.workers = 0."
)


class ActorClient:
    """It wraps Ray's untyped handle, so that mypy checks the calls."""

    def __init__(self, handle: Any, ray: Any) -> None:
        self._handle = handle
        self.host = ""
        self.contact = Contact(RENEWAL_SECONDS + ROUND_TRIP_SECONDS)
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Resolves to what has happened to its workers, once none of them can be running."""
        self._ray = ray
        self._node_time = -math.inf
        self._has_failed = asyncio.Event()
        self._cause = ""
        self._direct: RepeatingCaller[RayActor] | None = None

    async def use_direct_connection(self) -> None:
        raise_open_file_limit()
        key = new_key()
        port = await self.call(RayActor.listen, self.host, key)
        self._direct = RepeatingCaller((self.host, port), key)

    async def check_port(self) -> None:
        """That of the direct connection, if there is one."""
        if not self._direct:
            return
        try:
            await self._direct.connect()
        except OSError as error:
            await self.call(RayActor.ping)  # raises if the actor has died instead
            reason = os.strerror(error.errno) if error.errno else str(error) or "no answer"
            port = self._direct.address[1]
            raise InputError(
                f"Port {port} of {self.host} can't be reached ({reason}). {OPEN_PORTS}"
            ) from None

    def kill(self) -> None:
        if self._direct:
            self._direct.close()
        self._ray.kill(self._handle)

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
            with suppress(self._ray.exceptions.ActorUnavailableError):
                result: Result = await getattr(self._handle, method.__name__).remote(*args, **kwargs)
                return result
            await asyncio.sleep(ROUND_TRIP_SECONDS)

    async def call_cheaply(
        self,
        method: Callable[Concatenate[RayActor, Params], Awaitable[Result]],
        /,
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> Result:
        """As `call`, but over the direct connection if there is one. An error in it fails the actor."""
        return await (self._direct or self).call(method, *args, **kwargs)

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
        except self._ray.exceptions.RayError:
            self._fail(f"was lost with its actor or its node, {self.host}")
        finally:
            reply.cancel()
        raise NodeLost(await asyncio.shield(self.lost))

    async def renew_lease(self) -> float:
        """Returns the node's clock."""
        self._node_time = await self.call_cheaply(RayActor.renew_lease, self._node_time + LEASE_SECONDS)
        self.contact.note_answer()
        return self._node_time

    async def keep_lease(self, timeout: float) -> None:
        """Returns once the actor is `lost`, because it failed or gave no answer for `timeout` seconds."""
        renewing = run_concurrently(self._keep_renewing(), self._probe_while_late())
        beside = [self.unless_lost(renewing), self._fail_on_silence(timeout)]
        if self._direct:
            beside.append(self.unless_lost(self.call(RayActor.raise_on_failure)))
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

    async def _probe_while_late(self) -> None:
        """In a partition, the node may drop a connection unannounced while every call on it awaits its reply.

        Only new bytes reveal that, and Ray would send none for up to five minutes.
        """
        while True:
            await asyncio.sleep(RENEWAL_SECONDS)
            if self.contact.is_late:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.call_cheaply(RayActor.ping), RENEWAL_SECONDS)

    async def _fail_on_silence(self, seconds: float) -> None:
        await wait_until_unchanged(lambda: self.contact.answered_at, seconds)
        cause = f"was given up: its node, {self.host}, did not answer for {seconds:g} s (cluster.timeout)"
        if self._direct and not self._direct.has_connected:
            cause += f". Its port {self._direct.address[1]} was never reached. {OPEN_PORTS.rstrip('.')}"
        self._fail(cause)

    def _fail(self, cause: str) -> None:
        self._cause = self._cause or cause
        self._has_failed.set()
