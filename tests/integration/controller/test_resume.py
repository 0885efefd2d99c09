"""Real runs that are stopped, killed or run out of disk space, and then resumed."""

import json
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import psutil
import pytest
import torch

import freewheel as fw

from support.runs import RunFiles, Traps, freewheel, in_background, needs_sandbox, write_recipe
from support.waiting import eventually


def test_tasks_0_to_7_are_each_trained_on_once_across_a_crash_after_one_step(tmp_path):
    run = RunFiles(tmp_path / "run")
    traps = Traps(tmp_path)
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
    assert Counter(episode["task_id"] for episode in run.episodes(state="trained")) == {
        f"train-{n}": 4 for n in range(8)
    }


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A run that got SIGTERM in every process, as from a job scheduler, in the middle of a step."""
    folder = tmp_path_factory.mktemp("stopped")
    run = RunFiles(folder / "run")
    traps = Traps(folder)
    recipe = write_recipe(folder, run={"steps": 10_000}, checkpoint={"every": 1000}, eval=[{"every": 1000}])
    with in_background(recipe, env=traps.environment) as process:
        eventually(lambda: len(run.steps) > 2)
        traps.arm("step")
        eventually(lambda: traps.is_sprung("step"))
        run.current_step = len(run.steps) + 1
        for member in traps.processes():
            with suppress(psutil.Error):
                member.send_signal(signal.SIGTERM)
        traps.release()
        run.errors = process.communicate()[1]
    return run


def test_sigterm_ends_the_current_step_and_checkpoints(stopped):
    assert stopped.errors == "error: The run was stopped before its last step.\n"
    assert (stopped.summary["status"], stopped.summary["steps"]) == ("stopped", len(stopped.steps))
    assert (
        stopped.checkpoints.steps() == [0, len(stopped.steps)] and len(stopped.steps) >= stopped.current_step
    )
    assert not [row for row in stopped.event_rows("restart") if row["worker"] in ("trainer", "engine")]
    stopped.assert_counts_add_up()


def test_a_moved_run_resumes_with_new_settings_and_its_log_still_replays(stopped, tmp_path):
    run = RunFiles(shutil.copytree(stopped.path, tmp_path / "moved"))
    done = len(stopped.steps)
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
    run = RunFiles(tmp_path / "run")
    plugin = tmp_path / "own.py"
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
    recipe = (stopped.path / "recipe.toml").read_text()
    summary = stopped.summary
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
    disk = tmp_path / "disk"
    disk.mkdir()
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
