"""Calls that are safe to repeat, over a connection that is made again whenever it breaks."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Concatenate, Generic, TypeVar

from freewheel.network import Address
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.messages import Call
from freewheel.runtime.peers.client import connect_to_peer
from freewheel.runtime.peers.listener import HANDSHAKE_SECONDS, Peer, PeerListener
from freewheel.runtime.service import Params, PeerService, Result
from freewheel.runtime.worker import Client, WorkerDied

RETRY_SECONDS = 1.0
Target = TypeVar("Target")


class CallServer(PeerService):
    """Runs the async methods of `target` for whoever has `key`. Each call is a task."""

    def __init__(self, target: object, host: str, key: bytes) -> None:
        self._listener = PeerListener(host, key, lambda: Peer(self, self._on_call))
        self.port = self._listener.port
        self._target = target
        self._answering: set[asyncio.Task[None]] = set()
        self._failure: asyncio.Future[None] = asyncio.Future()

    async def run(self) -> None:
        """It ends only by raising the error of the listener, or of a call."""
        await run_concurrently(self._listener.run(), self._failure)

    async def close(self) -> None:
        """A connection holds no state. A call that was under way on it runs on, and its reply is dropped."""

    def _on_call(self, peer: Peer, call: Call) -> None:
        if call.id is not None:
            task = asyncio.create_task(self._answer(peer, call.id, call))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

    async def _answer(self, peer: Peer, call_id: int, call: Call) -> None:
        try:
            result = await getattr(self._target, call.method)(*call.args, **call.kwargs)
            peer.reply(call_id, result)
            peer.flush()
        except Exception as error:
            if not self._failure.done():
                self._failure.set_exception(error)


class RepeatingCaller(Generic[Target]):
    """Makes each call to a `CallServer` until it is answered. So a call may have run more than once."""

    def __init__(self, address: Address, key: bytes) -> None:
        self.address = address
        self._key = key
        self._client: Client[Any] | None = None
        self._connecting = asyncio.Lock()

    @property
    def has_connected(self) -> bool:
        return self._client is not None

    async def connect(self) -> Client[Any]:
        """Raises `OSError`."""
        async with self._connecting:
            if self._client is None or self._client.is_dead:
                async with asyncio.timeout(HANDSHAKE_SECONDS):
                    self._client = await connect_to_peer("call server", self.address, self._key)
            return self._client

    async def call(
        self,
        method: Callable[Concatenate[Target, Params], Awaitable[Result]],
        /,
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> Result:
        while True:
            with suppress(OSError, WorkerDied):
                client = await self.connect()
                return await client.call(method, *args, **kwargs)
            await asyncio.sleep(RETRY_SECONDS)

    def close(self) -> None:
        if self._client:
            self._client.disconnect()
