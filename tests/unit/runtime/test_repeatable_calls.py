"""Calls over real sockets, which break at random."""

import asyncio
import random
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import pytest

from freewheel.config.sections.cluster import ClusterSettings
from freewheel.network import LOOPBACK, listen
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.peers import repeatable
from freewheel.runtime.peers.handshake import new_key
from freewheel.runtime.peers.repeatable import RepeatingCaller
from freewheel.runtime.ray.actor import RayActor, _Relay
from freewheel.runtime.ray.cluster import Cluster


@asynccontextmanager
async def serving():
    """Gives an actor and its caller. Its one worker, of pid 0, sends back whatever it gets."""
    relay = _Relay("worker", pid=0)
    relay.connection_made(SimpleNamespace(write=relay.data_received))
    actor = RayActor()
    actor._relays[0] = relay
    key = new_key()
    with closing(RepeatingCaller((LOOPBACK, await actor.listen(LOOPBACK, key)), key)) as caller:
        yield actor, caller


@pytest.mark.parametrize("seed", range(10))
def test_a_stream_comes_through_connections_that_keep_breaking(seed, monkeypatch):
    monkeypatch.setattr(repeatable, "RETRY_SECONDS", 0)
    chance = random.Random(seed)
    pieces = [chance.randbytes(chance.choice([1, 100, 100, 1_500_000])) for _ in range(40)]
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

    async def keep_breaking(caller):
        while len(broken) < 20:
            for _ in range(chance.randint(1, 30)):
                await asyncio.sleep(0)
            if caller.has_connected:
                broken.add(caller._client)
                caller._client._transport.abort()

    async def main():
        async with serving() as (_, caller):
            breaking = asyncio.create_task(keep_breaking(caller))
            _, received = await asyncio.gather(send(caller), receive(caller))
            breaking.cancel()
        return received

    assert asyncio.run(main()) == whole
    assert len(broken) > 3


def test_an_actor_that_has_taken_the_port_of_another_is_not_called():
    async def main():
        async with serving() as (_, caller):
            await RepeatingCaller(caller.address, new_key()).connect()

    with pytest.raises(ConnectionError):
        asyncio.run(main())


def test_a_port_that_accepts_and_says_nothing_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(repeatable, "HANDSHAKE_SECONDS", 0.1)

    async def main():
        with listen(LOOPBACK) as silent:
            await RepeatingCaller(silent.getsockname(), new_key()).connect()

    with pytest.raises(TimeoutError):
        asyncio.run(main())


def test_an_error_in_a_direct_call_fails_the_actor():
    async def main():
        async with serving() as (actor, caller):
            await run_concurrently(actor.raise_on_failure(), caller.call(RayActor.read, 0, "no offset"))

    with pytest.raises(TypeError, match="'str' and 'int'"):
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
