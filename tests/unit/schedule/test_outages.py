"""The real rollout loop, scheduler and breaker on a virtual clock, with sources that are slow or down."""

import asyncio
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from freewheel.config.sections.schedule import ScheduleSettings
from freewheel.controller.group_tasks import GroupTasks
from freewheel.controller.rollout_loop import RolloutLoop
from freewheel.errors import RunError
from freewheel.monitoring.failures import FailureMonitor
from freewheel.records import Task, Trace
from freewheel.runtime.concurrency import run_concurrently
from freewheel.schedule.scheduler import RunShape, Scheduler
from freewheel.store.database import Database
from freewheel.store.ledger import Ledger

from support.virtual_time import now, run_virtually


class World:
    """A source maps a random generator and an episode to its seconds and whether it works."""

    def __init__(
        self, sources, steps, weights=None, seed=0, patience=10.0, groups=4, group_size=4, **schedule
    ):
        self.episodes = []
        self.sources, self.chance, self.patience = sources, random.Random(seed), patience
        self.settings, self.shape = ScheduleSettings(**schedule), RunShape(steps, groups, group_size, False)
        self.weights = weights or dict.fromkeys(sources, 1)
        self.step, self.events, self.trained, self.task_source = (
            0,
            [],
            [],
            SimpleNamespace(tasks=[Task({})], reward_version=None),
        )

    def event(self, kind, message):
        self.events.append((kind, now()))

    async def play(self, episode, router, on_restart):
        episode.traces.append(trace := Trace())
        trace.add_turn([1], [0.0], [self.step])
        seconds, works = self.sources[episode.source](self.chance, episode)
        await asyncio.sleep(seconds)
        episode.reward, episode.error = (1.0, None) if works else (None, "the server is down")

    async def train(self, loop):
        while self.step < self.shape.steps:
            loop.publish(self.step)
            batch = (await loop.next_batch()).episodes
            assert all(self.step - each.oldest_version <= self.settings.staleness_bound for each in batch)
            self.episodes += batch
            self.trained += [
                (now(), source) for source in {each.group: each.source for each in batch}.values()
            ]
            await asyncio.sleep(1)
            self.step += 1

    def run(self):
        async def main():
            scheduler = Scheduler(self.settings, self.shape, self.weights, now)
            store, watch = Database(":memory:"), FailureMonitor(self, len(self.sources), self.patience)
            runners = dict.fromkeys(self.sources, self)
            loop = RolloutLoop(scheduler, runners, GroupTasks(runners, store, 0), None, store, self, watch)
            try:
                await run_concurrently(self.train(loop), beside=[loop.run()])
            finally:
                self.seconds = now()
                assert sum(Ledger(store).counts().values()) == 2 * loop.started
            return self

        return run_virtually(main())

    def times(self, kind):
        return [time for each, time in self.events if each == kind]


def sound(chance, episode):
    return chance.uniform(0.5, 1.5), True


def down_between(start, end, seconds=0.01):
    return lambda chance, episode: (seconds, False) if start <= now() < end else sound(chance, episode)


@pytest.mark.parametrize("stragglers", ["retry", "wait", "trim"])
def test_the_trained_mix_follows_the_weights_though_one_source_is_ten_times_slower(stragglers):
    sources = {"fast": sound, "slow": lambda chance, _: (10 * chance.uniform(0.5, 1.5), True)}
    world = World(sources, 100, {"fast": 1, "slow": 3}, stragglers=stragglers).run()
    assert Counter(source for _, source in world.trained) == {"fast": 100, "slow": 300}


def test_a_source_that_is_down_gives_up_its_places_and_comes_back_without_a_flood():
    world = World({"sound": sound, "shaky": down_between(20, 80)}, 200).run()
    (paused,), (resumed,) = world.times("source_paused"), world.times("source_resumed")
    assert 20 < paused < 23 and 80 < resumed < 115
    meanwhile = Counter(source for time, source in world.trained if 30 < time < 80)
    assert meanwhile.keys() == {"sound"} and meanwhile["sound"] > 45 * 4
    after = Counter(source for time, source in world.trained if resumed + 5 < time < resumed + 25)
    assert after["shaky"] / after.total() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("seed", range(5))
def test_a_run_in_which_nearly_everything_fails_stops_within_seconds(seed):
    world = World({"only": lambda chance, _: (0.1, now() < 5 or chance.random() < 0.05)}, 1000, seed=seed)
    with pytest.raises(RunError, match="the server is down"):
        world.run()
    assert world.seconds < 30


def test_patience_sits_out_an_outage_of_the_only_source():
    assert World({"only": down_between(5, 100)}, 20, patience=200.0).run().step == 20


def test_bad_tasks_that_fail_long_before_sound_ones_end_trip_nothing():
    def source(chance, episode):
        return (0.01, False) if episode.group % 3 == 0 else (100, True)

    assert not World({"only": source}, 10, groups=64).run().times("source_paused")


@pytest.mark.parametrize("seed", range(40))
def test_outages_never_deadlock_a_run_or_lose_an_episode(seed):
    chance = random.Random(seed)
    sources = {
        name: down_between(
            start := chance.uniform(3, 15), start + chance.uniform(1, 60), chance.choice([0.01, 3])
        )
        for name in "abc"[: chance.randint(1, 3)]
    }
    schedule = {
        "max_staleness": chance.choice([0, 1, 4]),
        "stragglers": chance.choice(["retry", "wait", "trim"]),
    }
    world = World(sources, 30, seed=seed, patience=1000.0, groups=chance.randint(1, 5), **schedule).run()
    assert world.step == 30 and world.times("episode_failed")
