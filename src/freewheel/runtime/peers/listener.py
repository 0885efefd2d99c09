"""A worker's end of the connections from its peers."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from freewheel.network import listen, raise_open_file_limit
from freewheel.runtime.messages import Call, Decoder, Reply, encode
from freewheel.runtime.peers.handshake import authenticate
from freewheel.runtime.service import PeerService

HANDSHAKE_SECONDS = 30.0
MAX_HANDSHAKES = 256
"""At once, so that strangers who connect and say nothing can't use up the worker's files."""


class Peer(asyncio.Protocol):
    """One connection. Its replies never block, so a peer that stops reading holds up no other."""

    def __init__(self, service: PeerService, on_call: Callable[["Peer", Call], None]) -> None:
        self.service = service
        self._on_call = on_call
        self._decoder = Decoder()
        self._outbox: list[bytes] = []
        self._transport: asyncio.Transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for call in self._decoder.feed(data):
            self._on_call(self, call)

    def connection_lost(self, error: Exception | None) -> None:
        self._on_call(self, Call(None, PeerService.close.__name__, (), {}))

    def reply(self, call_id: int, result: object) -> None:
        """It is sent by `flush`."""
        self._outbox.append(encode(Reply(call_id, result)))

    def flush(self) -> None:
        if not self._transport.is_closing():
            self._transport.write(b"".join(self._outbox))
        self._outbox.clear()


class PeerListener:
    """Gives a `Peer` to each connection that has the key."""

    def __init__(self, host: str, key: bytes, new_peer: Callable[[], Peer]) -> None:
        raise_open_file_limit()
        self._socket = listen(host)
        self._socket.setblocking(False)
        self.port = int(self._socket.getsockname()[1])
        self._key = key
        self._new_peer = new_peer
        self._handshakes: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        while True:
            if len(self._handshakes) >= MAX_HANDSHAKES:
                await asyncio.wait(self._handshakes, return_when=asyncio.FIRST_COMPLETED)
            with suppress(ConnectionError):  # it was reset while it waited
                connection, _ = await asyncio.get_running_loop().sock_accept(self._socket)
                handshake = asyncio.create_task(self._admit(connection))
                self._handshakes.add(handshake)
                handshake.add_done_callback(self._handshakes.discard)

    async def _admit(self, connection: socket.socket) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                await authenticate(connection, self._key, is_server=True)
        except OSError:  # a real peer tries again, and reports it if that keeps failing
            connection.close()
        else:
            await asyncio.get_running_loop().connect_accepted_socket(self._new_peer, connection)
