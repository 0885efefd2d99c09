"""The router over engines that are simulated on a virtual clock."""

import asyncio
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from freewheel.engines.router import Router
from freewheel.records import Snapshot

from support.engines import CountingEngine, request
from support.virtual_time import run_virtually


def test_a_continuation_asks_for_what_is_left_of_the_budget():
    async def main():
        router = Router([engine])
        generating = asyncio.create_task(router.generate(0, request(3, 10)))
        await asyncio.sleep(6.5)
        await router.load(Snapshot(1, "", 1))
        return await generating

    engine = CountingEngine()
    completion = run_virtually(main())
    assert [(len(sent.prompt), sent.max_tokens) for sent in engine.requests] == [(3, 10), (9, 4)]
    assert (completion.tokens, completion.versions) == (list(range(3, 13)), [0] * 6 + [1] * 4)


def test_groups_are_spread_and_each_stays_near_its_cache():
    async def episode(router, group):
        with router.episode(group):
            for _ in range(3):
                await router.generate(group, request(group + 1, 2))
                await asyncio.sleep(rng.random())

    async def main():
        router = Router(engines)
        await asyncio.gather(*(episode(router, group) for group in range(6) for _ in range(4)))

    rng = random.Random(0)
    engines = [CountingEngine() for _ in range(3)]
    run_virtually(main())
    for engine in engines:
        assert list(Counter(len(sent.prompt) for sent in engine.requests).values()) == [12, 12]


@pytest.mark.parametrize("seed", range(20))
def test_syncs_lose_and_repeat_no_token_and_start_none_under_old_weights(seed):
    rng = random.Random(seed)
    published = [0]

    async def episode(router, group):
        await asyncio.sleep(rng.uniform(0, 40))
        with router.episode(group):
            length = rng.randint(1, 5)
            budget = rng.randint(1, 20)
            version = published[0]
            completion = await router.generate(group, request(length, budget))
        assert completion.tokens == list(range(length, length + budget))
        assert completion.versions == sorted(completion.versions) and completion.versions[0] >= version
        return len(set(completion.versions))

    async def syncs(router):
        for version in range(1, 15):
            await asyncio.sleep(rng.uniform(0, 6))
            published[0] = version
            await router.load(Snapshot(version, "", version))

    async def main():
        router = Router([CountingEngine(rng.uniform(0, 3)) for _ in range(rng.randint(1, 4))])
        return await asyncio.gather(syncs(router), *(episode(router, number // 3) for number in range(30)))

    assert max(run_virtually(main())[1:]) > 1


def test_the_time_that_episodes_spend_in_the_environment_is_measured(monkeypatch):
    async def main():
        clock = SimpleNamespace(monotonic=asyncio.get_running_loop().time)
        monkeypatch.setattr("freewheel.engines.router.time", clock)
        router = Router([CountingEngine()])
        assert router.env_share is None
        with router.episode(0):
            await router.generate(0, request(1, 2))
            await asyncio.sleep(6)
        return router.env_share

    assert run_virtually(main()) == pytest.approx(0.75)
