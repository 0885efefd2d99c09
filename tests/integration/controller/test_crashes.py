"""Crashes and resumes of the real rollout loop, on a virtual clock."""

import random
from collections import Counter

import pytest

from freewheel.config.sections.schedule import ScheduleSettings
from freewheel.schedule.scheduler import Cursor, RunShape, Scheduler
from freewheel.store.database import Database
from freewheel.store.ledger import Ledger
from freewheel.store.steps import StepLog

from support.simulated.resumes import SimulatedAttempt, episodes_of


@pytest.mark.parametrize("stragglers", ["retry", "wait", "trim"])
@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 60), marks=pytest.mark.long)], ids=str)
def test_crashes_at_any_moment_lose_no_episode_and_train_on_each_task_once(stragglers, seeds):
    for seed in seeds:
        chance = random.Random(seed)
        database = Database(":memory:")
        settings = ScheduleSettings(stragglers=stragglers, max_staleness=chance.choice([0, 1, 3]))
        shape = RunShape(12, chance.randint(1, 3), 3, chance.random() < 0.3)
        rollbacks = chance.choice([0, 0, 0.1])
        while StepLog(database).done < shape.steps:
            attempt = SimulatedAttempt(database, settings, shape, chance, rollbacks=rollbacks)
            database = attempt.run_for(chance.uniform(0, 8), crashes=chance.random() < 0.7)
        Ledger(database).abandon(shape.steps)
        episodes = episodes_of(database)
        counts = Ledger(database).counts()
        assert counts.pop("started") == sum(counts.values()) == len(episodes), seed
        records = [StepLog(database).find(step) for step in range(1, shape.steps + 1)]
        trained = [episode for episode in episodes if episode["state"] == "trained"]
        trained_ids = [episode["id"] for episode in trained]
        recorded_ids = [episode_id for record in records for episode_id in record.episodes]
        assert sorted(recorded_ids) == sorted(trained_ids)
        task_steps = {(episode["task_id"], episode["trained_step"]) for episode in trained}
        tasks = Counter(task for task, _ in task_steps)
        assert set(tasks.values()) == {1}, seed
        if not shape.filters and not rollbacks:
            assert (
                tasks.keys() == {episode["task_id"] for episode in episodes}
                and len(tasks) == 12 * shape.batch_groups
            )
            if stragglers == "wait":
                assert all(
                    episode["state"] == "trained" for episode in episodes if episode["reward"] is not None
                ), seed
        versions = {episode.id: episode.oldest_version for episode in Ledger(database).episodes(trained_ids)}
        for rollback in (record.step for record in records if record.restores is not None):
            assert all(
                versions[episode_id] >= rollback
                for record in records[rollback:]
                for episode_id in record.episodes
            ), seed


@pytest.mark.parametrize("seed", range(30))
def test_a_resume_under_another_schedule_never_deadlocks(seed):
    chance = random.Random(seed)
    database = Database(":memory:")
    while StepLog(database).done < 15:
        settings = ScheduleSettings(
            stragglers=chance.choice(["retry", "wait", "trim"]), max_staleness=chance.choice([0, 1, 5])
        )
        attempt = SimulatedAttempt(
            database, settings, RunShape(15, chance.randint(1, 4), chance.randint(2, 4), False), chance
        )
        before = attempt.step
        seconds = chance.choice([2, 5, 1000])
        database = attempt.run_for(seconds, crashes=True)
        assert seconds < 1000 or StepLog(database).done == 15 > before


def test_a_resume_at_version_50_admits_three_batches_and_not_fifty_three():
    settings = ScheduleSettings(max_staleness=2)
    cursor = Cursor(next_group=200, next_slot=200, window=10**6)
    scheduler = Scheduler(settings, RunShape(100, 4, 1, False), {"a": 1}, lambda: 0, 50, cursor)
    scheduler.publish(50)
    assert [slot.id for slot in scheduler.to_start] == list(range(200, 212))
