"""The actor's class with real workers, and without Ray."""

import asyncio
import os
import sys
from types import SimpleNamespace

import psutil

from freewheel.network import LOOPBACK
from freewheel.runtime.peers.handshake import new_key
from freewheel.runtime.protocol import Setup
from freewheel.runtime.ray.actor import RayActor


def descendants():
    return {process.pid for process in psutil.Process().children(recursive=True)}


def test_a_call_that_is_made_again_starts_nothing_twice(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.util", SimpleNamespace(get_node_ip_address=lambda: LOOPBACK))
    before = descendants()
    key = new_key()

    async def main():
        actor = RayActor()
        await actor.open(Setup(), {}, os.getcwd())
        try:
            await actor.open(Setup(), {}, os.getcwd())
            assert await actor.listen(LOOPBACK, key) == await actor.listen(LOOPBACK, key)
            first, while_forking = await asyncio.gather(actor.fork(0, "toy"), actor.fork(0, "toy"))
            assert first == while_forking == await actor.fork(0, "toy")
            second = await actor.fork(1, "toy")
            fork_server = psutil.Process(first).ppid()
            assert descendants() - before == {fork_server, first, second}
        finally:
            await actor.close()

    asyncio.run(main())
