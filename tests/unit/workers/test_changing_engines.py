"""Colocation and supervision add and remove engines in the middle of episodes."""

import asyncio
import random

import pytest

from freewheel.engines.protocol import EngineLost
from freewheel.engines.router import Router
from freewheel.records import Snapshot
from freewheel.runtime.concurrency import run_concurrently

from support.engines import CountingEngine, request
from support.virtual_time import run_virtually


class MortalEngine(CountingEngine):
    """Once it has died, every call to it raises."""

    def __init__(self, load_seconds):
        super().__init__(load_seconds)
        self._is_dead = False
        self._loading = asyncio.Lock()

    def die(self):
        self._is_dead = True
        self.epoch += 1

    async def generate(self, request):
        return self._unless_dead(await super().generate(request))

    async def load(self, snapshot):
        async with self._loading:
            self._unless_dead(await super().load(snapshot))

    def _unless_dead(self, answer):
        if self._is_dead:
            raise EngineLost
        return answer


@pytest.mark.parametrize("dedicated", [0, 1, 2])
@pytest.mark.parametrize("seed", range(10))
def test_colocation_loses_and_repeats_no_token(seed, dedicated):
    chance = random.Random(seed)
    colocated = CountingEngine()

    async def episode(router, group):
        with router.episode(group):
            for _ in range(3):
                await asyncio.sleep(chance.uniform(0, 10))
                length = chance.randint(1, 5)
                budget = chance.randint(1, 20)
                completion = await router.generate(group, request(length, budget))
                assert completion.tokens == list(range(length, length + budget))
                assert completion.versions == sorted(completion.versions)

    async def generate_and_train_in_turn(router):
        while True:
            router.add_colocated(colocated)
            await asyncio.sleep(chance.uniform(0, 8))
            router.remove(colocated)
            colocated.epoch += 1
            asked = len(colocated.requests)
            await asyncio.sleep(chance.uniform(0, 4))
            colocated.version += 1
            await router.load(Snapshot(colocated.version, "", colocated.version))
            assert len(colocated.requests) == asked, "it was sent a request while it trained"

    async def main():
        router = Router([CountingEngine(chance.uniform(0, 2)) for _ in range(dedicated)])
        episodes = [episode(router, number // 2) for number in range(24)]
        await run_concurrently(*episodes, beside=[generate_and_train_in_turn(router)])

    run_virtually(main())
    assert colocated.requests


@pytest.mark.parametrize("seed", range(30))
def test_lost_engines_cost_no_token_and_their_replacements_start_at_the_current_version(seed):
    chance = random.Random(seed)
    published = 0

    async def episode(router, group):
        await asyncio.sleep(chance.uniform(0, 60))
        with router.episode(group):
            length = chance.randint(1, 5)
            budget = chance.randint(1, 12)
            version = published
            completion = await router.generate(group, request(length, budget))
        assert completion.tokens == list(range(length, length + budget))
        assert completion.versions[0] >= version

    async def kill_and_replace(router):
        while True:
            engine = MortalEngine(chance.uniform(0, 2))
            router.add(engine)
            await asyncio.sleep(chance.uniform(0, 25))
            engine.die()
            await asyncio.sleep(chance.uniform(0, 5))

    async def publish(router):
        nonlocal published
        while True:
            await asyncio.sleep(chance.uniform(1, 8))
            published += 1
            await router.load(Snapshot(published, "", published))

    async def main():
        router = Router([])
        loops = [asyncio.create_task(publish(router))]
        loops += [asyncio.create_task(kill_and_replace(router)) for _ in range(seed % 3 + 1)]
        episodes = [episode(router, number // 3) for number in range(30)]
        await asyncio.wait_for(asyncio.gather(*episodes), 10_000)
        assert not any(loop.done() for loop in loops)

    run_virtually(main())
