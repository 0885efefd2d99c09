"""Connects to a worker that listens for its peers."""

import asyncio
import socket
from contextlib import ExitStack
from typing import Any

from freewheel.network import Address, family_of
from freewheel.runtime.peers.handshake import authenticate
from freewheel.runtime.worker import Client

CONNECT_SECONDS = 10.0


async def connect_to_peer(name: str, address: Address, key: bytes) -> Client[Any]:
    """Raises `OSError`. The handshake has no time limit, since the peer may be in a long call."""
    loop = asyncio.get_running_loop()
    client: Client[Any] = Client(name, 0, address[0])
    with ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.socket(family_of(address[0])))
        connection.setblocking(False)
        async with asyncio.timeout(CONNECT_SECONDS):
            await loop.sock_connect(connection, address)
        await authenticate(connection, key, is_server=False)
        on_failure.pop_all()
    await loop.create_connection(lambda: client, sock=connection)
    return client
