"""A worker's port, on loopback."""

import asyncio
import socket

import pytest

from freewheel.network import LOOPBACK
from freewheel.runtime.messages import Call, encode
from freewheel.runtime.peers.client import connect_to_peer
from freewheel.runtime.peers.handshake import DIGEST_BYTES, NONCE_BYTES, new_key
from freewheel.runtime.peers.listener import Peer, PeerListener

from support.waiting import until

KEY = new_key()


def with_listener(test):
    """`test` is given its address. Returns the calls that were decoded."""
    calls = []

    async def main():
        listener = PeerListener(LOOPBACK, KEY, lambda: Peer(None, lambda peer, call: calls.append(call)))
        listening = asyncio.create_task(listener.run())
        await test((LOOPBACK, listener.port), calls)
        listening.cancel()

    asyncio.run(main())
    return [call.method for call in calls]


def test_a_peer_with_the_key_is_heard_until_it_goes():
    async def test(address, calls):
        client = await connect_to_peer("engine", address, KEY)
        client.tell(len)
        await until(lambda: calls)
        client.disconnect()
        await until(lambda: len(calls) == 2)

    assert with_listener(test) == ["len", "close"]


def test_a_peer_of_another_run_is_refused():
    async def test(address, calls):
        with pytest.raises(ConnectionError, match="this run's key"):
            await connect_to_peer("engine", address, new_key())

    assert with_listener(test) == []


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux has it")
def test_a_request_that_is_never_acknowledged_has_a_time_limit():
    async def test(address, calls):
        client = await connect_to_peer("engine", address, KEY)
        connection = client._transport.get_extra_info("socket")
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 30_000
        client.disconnect()

    with_listener(test)


def test_a_handshake_that_is_forwarded_from_another_port_is_refused():
    async def pipe(reader, writer):
        while data := await reader.read(1024):
            writer.write(data)
        writer.close()

    async def test(address, calls):
        async def forward(reader, writer):
            far_reader, far_writer = await asyncio.open_connection(*address)
            await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer), return_exceptions=True)

        async with await asyncio.start_server(forward, LOOPBACK, 0) as forwarder:
            with pytest.raises(ConnectionError, match="this run's key"):
                await connect_to_peer("engine", forwarder.sockets[0].getsockname(), KEY)

    assert with_listener(test) == []


@pytest.mark.parametrize("echoes", [False, True])
def test_nothing_is_decoded_without_the_handshake(echoes):
    async def test(address, calls):
        reader, writer = await asyncio.open_connection(*address)
        if echoes:  # the server's own nonce and proof
            writer.write(await reader.readexactly(NONCE_BYTES))
            writer.write(await reader.readexactly(DIGEST_BYTES))
        writer.write(3 * encode(Call(None, "len", (), {})))
        try:
            await reader.read()
        except ConnectionResetError:
            assert reader.exception()
        writer.close()

    assert with_listener(test) == []
