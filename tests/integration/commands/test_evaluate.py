"""Failed and timed-out episodes in real runs and evaluations."""

import json
import time

import pytest

from freewheel.store.episodes import EpisodeReader

from support.runs import RunFiles, freewheel, in_background, write_recipe
from support.waiting import eventually

ENVS = """
import asyncio
from pathlib import Path

import freewheel as fw


class Base(fw.Env):
    @classmethod
    def tasks(cls, split, options):
        return [{"id": f"{split}-{number}", "number": number} for number in range(40)]

    async def reset(self, task):
        return "Go."


class MostlyFails(Base):
    def reward(self, episode):
        return 1 / (episode.task["number"] < 4)


class FailsWhenWrong(Base):
    def reward(self, episode):
        if episode.task["number"] % 4:
            return 1.0
        if self.options.get("broken"):
            raise ValueError("the answer can't be parsed")
        return -1.0


class Hangs(Base):
    '''A random model starts about one reply in six with such a character.'''

    async def reward(self, episode):
        await asyncio.sleep(60 if "0" <= episode.final_text[:1] <= "Z" else 0)
        return 1.0


class Gated(Base):
    async def reward(self, episode):
        while episode.task["number"] >= 10 and not Path(self.options["gate"]).exists():
            await asyncio.sleep(0.02)
        return 1 + sum(episode.final_text.encode()) % 7


class GoesDown(Base):
    async def reward(self, episode):
        if episode.task.id.startswith("val") and Path(self.options["down"]).exists():
            Path(self.options["down"]).with_suffix(".met").touch()
            raise ConnectionError("the service is down")
        while episode.task.id.startswith("train") and not Path(self.options["go"]).exists():
            await asyncio.sleep(0.02)
        return float(episode.task["number"] % 2)
"""


def recipe_with(folder, env, source=None, **sections):
    (folder / "envs.py").write_text(ENVS)
    source = {"env": f"envs.py:{env}"} | (source or {})
    return write_recipe(folder, source=source, check={"enabled": False}, **sections)


def evaluated(folder):
    return list(EpisodeReader(folder / "episodes.db").rows(evaluation="val"))


@pytest.mark.long
def test_eval_exits_1_when_most_episodes_fail(tmp_path):
    done = freewheel("eval", recipe_with(tmp_path, "MostlyFails", eval=[{}]), status=1, cwd=tmp_path)
    assert "36 of 40 episodes of val failed" in done.stderr and "mean reward" not in done.stdout


def test_eval_of_a_run_counts_a_failure_as_the_lowest_reward_that_the_run_has_seen(tmp_path):
    freewheel("train", recipe_with(tmp_path, "FailsWhenWrong", eval=[{"max_tasks": 8}], run={"steps": 1}))
    done = freewheel("eval", tmp_path / "run", "source.toy.options.broken=true", "--json", cwd=tmp_path)
    scores = json.loads(done.stdout)["val"]
    assert (scores["failed"], scores["reward"]) == (2, 0.5)
    assert "count as -1" in done.stderr


@pytest.mark.long
def test_the_policy_unlearns_a_reply_that_outlasts_the_time_out(tmp_path):
    sections = {
        "run": {"steps": 40},
        "trainer": {"batch_size": 32, "lr": 1e-2},
        "rollout": {"max_turn_tokens": 1},
    }
    freewheel(
        "train", recipe_with(tmp_path, "Hangs", {"episode_timeout": 3.0}, **sections), "checkpoint.keep=9"
    )
    run = RunFiles(tmp_path / "run")
    run.assert_counts_add_up()
    hung = [episode["error"] is not None for episode in run.episodes()]
    assert sum(hung[:128]) / 128 > 0.08 and sum(hung[-256:]) / 256 <= 0.02
    assert {
        (episode["reward"], episode["ending"])
        for episode in run.episodes(state="trained")
        if episode["error"]
    } == {(0.0, "timeout")}
    run.assert_replay_is_exact(0)


@pytest.mark.long
def test_an_evaluation_waits_for_an_outage_to_end(tmp_path):
    down = tmp_path / "down"
    go = tmp_path / "go"
    source = {"options": {"down": str(down), "go": str(go)}}
    run = RunFiles(tmp_path / "run")
    with in_background(recipe_with(tmp_path, "GoesDown", source, eval=[{}], run={"steps": 1})) as process:
        eventually(lambda: run.evaluations)
        down.touch()
        go.touch()
        eventually(down.with_suffix(".met").exists)
        time.sleep(5)  # the outage, which has to outlast the evaluation's own retries
        down.unlink()
        assert process.wait(120) == 0
    assert [(row["eval/val/reward"], row["eval/val/failed"]) for row in run.evaluations] == [(0.5, 0)] * 2


@pytest.mark.long
def test_eval_of_a_step_resumes_after_a_kill_and_agrees_with_the_runs_own_evaluation(tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    source = {"options": {"gate": str(gate)}}
    sections = {"eval": [{}], "run": {"steps": 1}, "tools": {"workers": 0}}
    freewheel("train", recipe_with(tmp_path, "Gated", source, **sections))
    gate.unlink()
    out = tmp_path / "out"
    arguments = [tmp_path / "run", "--step=1", "--out", out]
    with in_background(*arguments, command="eval"):
        eventually(lambda: (out / "recipe.toml").exists() and len(evaluated(out)) == 10)
    before = evaluated(out)
    assert "has not finished" in freewheel("compare", f"{tmp_path}/run@1", out).stdout
    gate.touch()
    assert "10 of 40 episodes are stored" in freewheel("eval", *arguments).stderr
    assert evaluated(out)[:10] == before
    compared = json.loads(freewheel("compare", f"{tmp_path}/run@1", out, "--json").stdout)["val"]
    assert (compared["overall"]["tasks"], compared["won"], compared["lost"]) == (40, [], [])
    assert compared["overall"]["a"] > 0 and compared["notes"] == []
