"""The real rollout loop, scheduler and breaker on a virtual clock, with sources that are slow or down."""

import random
from collections import Counter

import pytest

from freewheel.errors import RunError

from support.simulated.rollouts import SimulatedRun
from support.virtual_time import now


def healthy(chance, episode):
    return chance.uniform(0.5, 1.5), True


def down_between(start, end, seconds=0.01):
    return lambda chance, episode: (seconds, False) if start <= now() < end else healthy(chance, episode)


@pytest.mark.parametrize("stragglers", ["retry", "wait", "trim"])
def test_the_trained_mix_follows_the_weights_though_one_source_is_ten_times_slower(stragglers):
    sources = {"fast": healthy, "slow": lambda chance, _: (10 * chance.uniform(0.5, 1.5), True)}
    run = SimulatedRun(sources, 100, {"fast": 1, "slow": 3}, stragglers=stragglers).run()
    assert Counter(source for _, source in run.trained) == {"fast": 100, "slow": 300}


def test_a_source_that_is_down_gives_up_its_places_and_comes_back_without_a_flood():
    run = SimulatedRun({"healthy": healthy, "shaky": down_between(20, 80)}, 200).run()
    (paused,) = run.times("source_paused")
    (resumed,) = run.times("source_resumed")
    assert 20 < paused < 23 and 80 < resumed < 115
    meanwhile = Counter(source for time, source in run.trained if 30 < time < 80)
    assert meanwhile.keys() == {"healthy"} and meanwhile["healthy"] > 45 * 4
    after = Counter(source for time, source in run.trained if resumed + 5 < time < resumed + 25)
    assert after["shaky"] / after.total() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("seed", range(5))
def test_a_run_in_which_nearly_everything_fails_stops_within_seconds(seed):
    run = SimulatedRun(
        {"only": lambda chance, _: (0.1, now() < 5 or chance.random() < 0.05)}, 1000, seed=seed
    )
    with pytest.raises(RunError, match="the server is down"):
        run.run()
    assert run.seconds < 30


def test_patience_sits_out_an_outage_of_the_only_source():
    assert SimulatedRun({"only": down_between(5, 100)}, 20, patience=200.0).run().step == 20


def test_bad_tasks_that_fail_long_before_good_ones_end_trip_nothing():
    def source(chance, episode):
        return (0.01, False) if episode.group % 3 == 0 else (100, True)

    assert not SimulatedRun({"only": source}, 10, groups=64).run().times("source_paused")


@pytest.mark.parametrize("seed", range(40))
def test_outages_never_deadlock_a_run_or_lose_an_episode(seed):
    chance = random.Random(seed)
    sources = {}
    for name in "abc"[: chance.randint(1, 3)]:
        start = chance.uniform(3, 15)
        sources[name] = down_between(start, start + chance.uniform(1, 60), chance.choice([0.01, 3]))
    schedule = {
        "max_staleness": chance.choice([0, 1, 4]),
        "stragglers": chance.choice(["retry", "wait", "trim"]),
    }
    run = SimulatedRun(sources, 30, seed=seed, patience=1000.0, groups=chance.randint(1, 5), **schedule).run()
    assert run.step == 30 and run.times("episode_failed")
