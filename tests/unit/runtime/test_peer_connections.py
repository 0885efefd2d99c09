"""A worker's port, on loopback."""

import asyncio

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
