"""When the publisher starts a broadcast."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

from freewheel.engines.router import Router
from freewheel.records import WeightChecksums
from freewheel.weight_sync.publisher import WeightPublisher
from freewheel.weight_sync.snapshot_pool import SnapshotPool


class Trainer:
    """It is also the broadcaster, and notes each revision that it sends."""

    def __init__(self):
        self.sent = []

    async def ready(self):
        pass

    async def checksums(self):
        return WeightChecksums({}, {}, {})

    async def broadcast(self, revision, engines, begin_sync):
        self.sent.append(revision)
        begin_sync()


class SlowEngine:
    def __init__(self):
        self.has_verified = asyncio.Event()

    async def load(self, snapshot):
        await self.has_verified.wait()


def test_a_broadcast_waits_for_a_replacement_that_still_verifies_its_first_weights(tmp_path):
    async def main(pool):
        trainer = Trainer()
        publisher = WeightPublisher(
            trainer,
            Router([]),
            trainer,
            SimpleNamespace(due=lambda step: ()),
            pool,
            to_engines="broadcast",
            to_evaluators="disk",
            keep_cache_syncs=0,
        )
        await publisher.publish(0, changed=True)
        engine = SlowEngine()
        await publisher.add_replacement(SimpleNamespace(is_dead=False), engine)
        publishing = asyncio.create_task(publisher.publish(1, changed=True))
        for _ in range(20):
            await asyncio.sleep(0)
        assert trainer.sent == [0, 0]
        engine.has_verified.set()
        await publishing
        assert trainer.sent == [0, 0, 1]

    with closing(SnapshotPool(tmp_path)) as pool:
        asyncio.run(main(pool))
