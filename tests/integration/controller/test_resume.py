"""Stopping, crashing and going on: real runs, and the real loops on a virtual clock."""

import asyncio
import json
import random
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
import torch

import freewheel as fw
from freewheel.config.sections.schedule import ScheduleSettings
from freewheel.controller.group_tasks import GroupTasks
from freewheel.controller.rollout_loop import RolloutLoop, read_cursor
from freewheel.monitoring.failures import FailureMonitor
from freewheel.records import StepRecord, Task, Trace
from freewheel.runtime.concurrency import run_concurrently
from freewheel.schedule.scheduler import Cursor, RunShape, Scheduler
from freewheel.store.database import Database
from freewheel.store.ledger import Ledger
from freewheel.store.steps import StepLog
from freewheel.store.tasks import TaskRecords

from support.runs import RunFiles, Traps, freewheel, in_background, needs_sandbox, write_recipe
from support.virtual_time import now, run_virtually
from support.waiting import eventually


class Life:
    """Trains from a database until a deadline. A crash is a copy of the database as it then stood."""

    def __init__(self, database, settings, shape, chance, tasks=1000, rollbacks=0.0, revisit=1.0):
        self.database, self.log, self.chance = database, StepLog(database), chance
        self.settings, self.shape, self.rollbacks, self.revisit = settings, shape, rollbacks, revisit
        self.step = self.version = self.log.done
        self.task_source = SimpleNamespace(
            tasks=[Task({"id": each}) for each in range(tasks)], reward_version=None
        )

    def event(self, kind, message):
        pass

    async def play(self, episode, router, on_restart):
        episode.traces.append(trace := Trace())
        trace.add_turn([1], [0.0], [self.version])
        await asyncio.sleep(self.chance.lognormvariate(0, 1))
        episode.reward = float(self.chance.random() < 0.5)

    async def train(self, loop):
        if not (pending := self.log.pending):
            loop.publish(self.step)
        while self.step < self.shape.steps:
            if not pending:
                rolls_back = self.chance.random() < self.rollbacks
                batch = (loop.roll_back() if rolls_back else await loop.next_batch()).episodes
                assert all(self.step - each.oldest_version <= self.settings.staleness_bound for each in batch)
                ids, groups = [each.id for each in batch], [each.group for each in batch]
                pending = StepRecord(self.step + 1, ids, groups, [], [], [], 1, 1, 1, 0, 1)
                pending.restores = 0 if rolls_back else None
                await asyncio.sleep(self.chance.choice([0, 0.3]))
                self.log.record(pending)
                TaskRecords(self.database).add(batch, {}, pending.step)
            await asyncio.sleep(self.chance.random())
            self.version = pending.step
            loop.publish(pending.step)
            await asyncio.sleep(self.chance.choice([0, 0.3]))
            self.log.commit(pending, {})
            self.step, pending = pending.step, None

    def live(self, seconds, *, crashes):
        async def main():
            version = self.step + bool(self.log.pending)
            scheduler = Scheduler(
                self.settings, self.shape, {"a": 1}, now, version, read_cursor(self.database)
            )
            loop = RolloutLoop(
                scheduler,
                {"a": self},
                GroupTasks({"a": self}, self.database, 0, self.revisit),
                None,
                self.database,
                self,
                FailureMonitor(self, 1, 0),
            )
            work = asyncio.ensure_future(run_concurrently(self.train(loop), beside=[loop.run()]))
            await asyncio.wait([work], timeout=seconds)
            self.database._db.backup(left._db)
            work.cancel()
            with suppress(asyncio.CancelledError):
                await work
            if not crashes:
                Ledger(self.database).abandon(self.step)
                self.database._db.backup(left._db)

        left = Database(":memory:")
        run_virtually(main())
        return left


def episodes_of(database):
    return [dict(row) for row in database.execute("SELECT * FROM episodes")]


@pytest.mark.parametrize("stragglers", ["retry", "wait", "trim"])
@pytest.mark.parametrize("seeds", [range(30), range(30, 60)], ids=str)
def test_crashes_at_any_moment_lose_no_episode_and_train_on_each_task_once(stragglers, seeds):
    for seed in seeds:
        chance, database = random.Random(seed), Database(":memory:")
        settings = ScheduleSettings(stragglers=stragglers, max_staleness=chance.choice([0, 1, 3]))
        shape, rollbacks = (
            RunShape(12, chance.randint(1, 3), 3, chance.random() < 0.3),
            chance.choice([0, 0, 0.1]),
        )
        while StepLog(database).done < shape.steps:
            life = Life(database, settings, shape, chance, rollbacks=rollbacks)
            database = life.live(chance.uniform(0, 8), crashes=chance.random() < 0.7)
        Ledger(database).abandon(shape.steps)
        episodes, counts = episodes_of(database), Ledger(database).counts()
        assert counts.pop("started") == sum(counts.values()) == len(episodes), seed
        records = [StepLog(database).find(step) for step in range(1, shape.steps + 1)]
        trained = [each for each in episodes if each["state"] == "trained"]
        assert sorted(each for record in records for each in record.episodes) == sorted(
            each["id"] for each in trained
        )
        tasks = Counter(task for task, _ in {(each["task_id"], each["trained_step"]) for each in trained})
        assert set(tasks.values()) == {1}, seed
        if not shape.filters and not rollbacks:
            assert (
                tasks.keys() == {each["task_id"] for each in episodes}
                and len(tasks) == 12 * shape.batch_groups
            )
            if stragglers == "wait":
                assert all(each["state"] == "trained" for each in episodes if each["reward"] is not None), (
                    seed
                )
        versions = {
            each.id: each.oldest_version for each in Ledger(database).episodes(each["id"] for each in trained)
        }
        for rollback in (record.step for record in records if record.restores is not None):
            assert all(
                versions[each] >= rollback for record in records[rollback:] for each in record.episodes
            ), seed


@pytest.mark.parametrize("seed", range(30))
def test_a_resume_under_another_schedule_never_deadlocks(seed):
    chance, database = random.Random(seed), Database(":memory:")
    while StepLog(database).done < 15:
        settings = ScheduleSettings(
            stragglers=chance.choice(["retry", "wait", "trim"]), max_staleness=chance.choice([0, 1, 5])
        )
        life = Life(
            database, settings, RunShape(15, chance.randint(1, 4), chance.randint(2, 4), False), chance
        )
        before, database = life.step, life.live(seconds := chance.choice([2, 5, 1000]), crashes=True)
        assert seconds < 1000 or StepLog(database).done == 15 > before


def test_a_resume_at_version_50_admits_three_batches_and_not_fifty_three():
    settings, cursor = ScheduleSettings(max_staleness=2), Cursor(next_group=200, next_slot=200, window=10**6)
    scheduler = Scheduler(settings, RunShape(100, 4, 1, False), {"a": 1}, lambda: 0, 50, cursor)
    scheduler.publish(50)
    assert [slot.id for slot in scheduler.to_start] == list(range(200, 212))


def test_tasks_0_to_7_are_each_trained_on_once_across_a_crash_after_one_step(tmp_path):
    run, traps = RunFiles(tmp_path / "run"), Traps(tmp_path)
    recipe = write_recipe(
        tmp_path,
        "Numbered",
        {
            "options": {"tasks": 8, "wait": 0.3},
            "max_turns": 2,
            "max_turn_tokens": 200,
            "max_episode_tokens": 512,
        },
        algorithm={"name": "ppo"},
        checkpoint={"every": 1, "keep": 9},
        check={"enabled": False},
    )
    traps.arm("step")
    with in_background(recipe, env=traps.environment) as process:
        eventually(lambda: traps.is_sprung("step"))
        traps.arm("step")
        traps.release()
        eventually(lambda: traps.is_sprung("step") and 1 in run.checkpoints.steps())
        assert len(run.steps) == 1
        assert "is in use by process" in freewheel("resume", run.path, status=2).stderr
        assert "freewheel resume" in freewheel("train", recipe, status=2).stderr
        process.kill()
    before = run.weights(1)
    (run.checkpoints.path(1) / "optimizer.safetensors").write_bytes(b"torn")
    output = freewheel("resume", run.path).stdout
    assert "step 1 is damaged" in output and "redone steps 1 to 1" in output
    assert all(torch.equal(before[name], weight) for name, weight in run.weights(1).items())
    run.assert_each_step_was_done_once()
    run.assert_replay_is_exact(0)
    assert Counter(each["task_id"] for each in run.episodes(state="trained")) == {
        f"train-{n}": 4 for n in range(8)
    }


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A run that got SIGTERM in every process, as from a job scheduler, in the middle of a step."""
    folder = tmp_path_factory.mktemp("stopped")
    run, traps = RunFiles(folder / "run"), Traps(folder)
    recipe = write_recipe(folder, run={"steps": 10_000}, checkpoint={"every": 1000}, eval=[{"every": 1000}])
    with in_background(recipe, env=traps.environment) as process:
        eventually(lambda: len(run.steps) > 2)
        traps.arm("step")
        eventually(lambda: traps.is_sprung("step"))
        run.step_in_hand = len(run.steps) + 1
        for each in traps.processes():
            with suppress(psutil.Error):
                each.send_signal(signal.SIGTERM)
        traps.release()
        run.errors = process.communicate()[1]
    return run


def test_sigterm_ends_the_step_in_hand_and_checkpoints(stopped):
    assert stopped.errors == "error: The run was stopped before its last step.\n"
    assert (stopped.summary["status"], stopped.summary["steps"]) == ("stopped", len(stopped.steps))
    assert (
        stopped.checkpoints.steps() == [0, len(stopped.steps)] and len(stopped.steps) >= stopped.step_in_hand
    )
    assert not [row for row in stopped.event_rows("restart") if row["worker"] in ("trainer", "engine")]
    stopped.assert_counts_add_up()


def test_a_moved_run_resumes_with_new_settings_and_its_log_still_replays(stopped, tmp_path):
    run, done = RunFiles(shutil.copytree(stopped.path, tmp_path / "moved")), len(stopped.steps)
    changes = {"run.steps": done + 4, "trainer.lr": 1e-4, "trainer.batch_size": 4, "algorithm.clip_high": 0.3}
    summary = fw.resume(run.path, changes)
    assert summary == run.summary and summary["dir"] == str(run.path)
    run.assert_each_step_was_done_once()
    run.assert_replay_is_exact(0)
    assert [row["train/lr"] for row in run.steps] == [3e-3] * done + [1e-4] * 4
    assert [row["step"] for row in run.evaluations] == [0, done + 4]
    assert not run.events("replayed")
    assert "has finished" in freewheel("resume", run.path).stdout and run.summary == summary


@pytest.mark.long
def test_a_plug_in_that_was_edited_before_a_resume_is_reported(tmp_path):
    run, plugin = RunFiles(tmp_path / "run"), tmp_path / "own.py"
    plugin.write_text("def centred(rewards):\n    return rewards - rewards.mean()\n")
    freewheel("train", write_recipe(tmp_path, algorithm={"advantage": "own.py:centred"}))
    plugin.write_text(plugin.read_text().replace("mean", "median"))
    freewheel("resume", run.path, "run.steps=5")
    assert [row["step"] for row in run.event_rows("inputs_changed")] == [4]


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("run.steps=1", "has reached step"),
        ("algorithm.name=ppo", "has a critic"),
        ("model.tiny.layers=2", r"can't change \[model\]"),
        ("source.0.name=other", "source"),
        ("trainer.lrr=1", "Did you mean 'lr'"),
        ("health.webhook=$NO_SUCH_HOOK", "NO_SUCH_HOOK must hold a URL"),
    ],
)
def test_a_bad_override_is_refused_and_changes_nothing(stopped, override, problem):
    recipe, summary = (stopped.path / "recipe.toml").read_text(), stopped.summary
    with pytest.raises(fw.InputError, match=problem):
        fw.resume(stopped.path, [override])
    assert (stopped.path / "recipe.toml").read_text() == recipe and stopped.summary == summary


FILL_THE_DISK = """
import os, shutil, subprocess, sys, time
recipe, run, copy = sys.argv[1:]
command, filler = [sys.executable, "-m", "freewheel"], os.path.dirname(run) + "/filler"
training = subprocess.Popen([*command, "train", recipe, f"run.dir={run}"], stdout=subprocess.DEVNULL)
while training.poll() is None and not os.path.exists(f"{run}/checkpoints/step_4"):
    time.sleep(0.02)
with open(filler, "wb", buffering=0) as file:
    while training.poll() is None and os.path.exists(f"{run}/.reserve"):
        try:
            file.write(bytes(4096))
        except OSError:
            time.sleep(0.05)
assert training.wait() == 1
shutil.copy(f"{run}/summary.json", f"{copy}.json")
os.remove(filler)
steps = len(open(f"{run}/metrics.jsonl").readlines()) + 12
subprocess.run([*command, "resume", run, f"run.steps={steps}"], check=True, stdout=subprocess.DEVNULL)
shutil.copytree(run, copy)
"""


@needs_sandbox
def test_a_full_disk_stops_the_run_with_a_message_and_it_resumes_once_there_is_room(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    recipe = write_recipe(
        tmp_path, run={"steps": 10_000}, checkpoint={"every": 2, "keep": 1}, check={"enabled": False}
    )
    small_disk = [
        "bwrap",
        "--die-with-parent",
        "--dev-bind",
        "/",
        "/",
        "--size",
        str(40 * 2**20),
        "--tmpfs",
        disk,
    ]
    script = [sys.executable, "-c", FILL_THE_DISK, recipe, disk / "run", tmp_path / "run"]
    done = subprocess.run([*small_disk, *script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (message,) = done.stderr.splitlines()
    assert "is full" in message and "freewheel resume" in message
    summary = json.loads((tmp_path / "run.json").read_text())
    assert summary["status"] == "failed" and "is full" in summary["error"]
    RunFiles(tmp_path / "run").assert_each_step_was_done_once()
