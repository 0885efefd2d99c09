"""Calls over real sockets, which break at random."""

import asyncio
import random
from contextlib import closing
from types import SimpleNamespace

import pytest

from freewheel.config.sections.cluster import ClusterSettings
from freewheel.network import LOOPBACK
from freewheel.runtime.cluster import Cluster
from freewheel.runtime.peers import repeatable
from freewheel.runtime.peers.handshake import new_key
from freewheel.runtime.peers.repeatable import CallServer, RepeatingCaller
from freewheel.runtime.ray_actor import RayActor, _Relay


def echoing_actor():
    """Its one worker, of pid 0, sends back whatever it gets."""
    relay = _Relay("worker", pid=0)
    relay.connection_made(SimpleNamespace(write=relay.data_received))
    actor = RayActor()
    actor._relays = {0: relay}
    return actor


@pytest.mark.parametrize("seed", range(10))
def test_a_stream_comes_through_connections_that_keep_breaking(seed, monkeypatch):
    monkeypatch.setattr(repeatable, "RETRY_SECONDS", 0)
    chance = random.Random(seed)
    pieces = [chance.randbytes(chance.choice([1, 100, 300_000])) for _ in range(40)]
    whole = b"".join(pieces)
    broken = set()

    async def send(caller):
        offset = 0
        for piece in pieces:
            await caller.call(RayActor.write, 0, offset, piece)
            offset += len(piece)

    async def receive(caller):
        received = b""
        while len(received) < len(whole):
            received += await caller.call(RayActor.read, 0, len(received))
        return received

    async def keep_breaking(callers):
        while True:
            for _ in range(chance.randint(1, 30)):
                await asyncio.sleep(0)
            caller = chance.choice(callers)
            if caller._client and len(broken) < 20:
                broken.add(caller._client)
                caller._client._transport.abort()

    async def main():
        key = new_key()
        address = (LOOPBACK, CallServer(echoing_actor(), LOOPBACK, key).port)
        with (
            closing(RepeatingCaller(address, key)) as writer,
            closing(RepeatingCaller(address, key)) as reader,
        ):
            breaking = asyncio.create_task(keep_breaking([writer, reader]))
            _, received = await asyncio.gather(send(writer), receive(reader))
            breaking.cancel()
        return received

    assert asyncio.run(main()) == whole
    assert len(broken) > 3


def test_an_actor_that_has_taken_the_port_of_another_is_not_called():
    async def main():
        server = CallServer(echoing_actor(), LOOPBACK, new_key())
        await RepeatingCaller((LOOPBACK, server.port), new_key()).connect()

    with pytest.raises(ConnectionError):
        asyncio.run(main())


@pytest.mark.parametrize(
    ("ports_are_open", "tls", "is_direct"),
    [(True, "", True), (True, "0", True), (True, "1", False), (True, "True", False), (False, "", False)],
)
def test_direct_connections_bypass_neither_a_firewall_nor_encryption(
    ports_are_open, tls, is_direct, monkeypatch
):
    monkeypatch.setenv("RAY_USE_TLS", tls)
    assert Cluster(None, ClusterSettings(), ports_are_open).connects_directly == is_direct
