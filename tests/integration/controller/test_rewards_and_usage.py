"""Whole runs with several sources or a judge, and what can be learnt from them afterwards."""

import json
import shutil
import tomllib
from statistics import fmean

import pytest
import tomli_w

from support.runs import TOY_ENVS, RunFiles, freewheel, write_recipe
from support.servers import serving, verdict


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    shutil.copy(TOY_ENVS, folder)
    sources = [
        {"name": "letters", "env": "toy_envs.py:Letters"},
        {"name": "digits", "env": "toy_envs.py:Digits", "weight": 3.0, "tool_schemas": False},
    ]
    recipe = write_recipe(
        folder,
        run={"steps": 50},
        rollout={"group_size": 16, "max_turn_tokens": 3},
        trainer={"batch_size": 64},
    )
    recipe.write_text(tomli_w.dumps(tomllib.loads(recipe.read_text()) | {"source": sources}))
    freewheel("train", recipe)
    return RunFiles(folder / "run")


def test_a_run_mixes_its_sources_by_weight_and_improves_on_both(run):
    run.assert_counts_add_up()
    assert (
        sum(row["source/digits/episodes"] for row in run.steps) == 0.75 * run.summary["episodes"]["trained"]
    )
    for name in ("letters", "digits"):
        metric = f"source/{name}/reward"
        rewards = [row[metric] for row in run.steps if metric in row]
        assert fmean(rewards[-5:]) > fmean(rewards[:3]) + 0.3
        assert fmean(rewards[:2]) < 0.35 and fmean(rewards[-5:]) > 0.5


def test_what_goes_unused_is_named_once(run):
    assert run.events("unused_tools") == [
        "In digits the model has not called these tools in recent steps: hint."
    ]
    assert run.events("unused_resources") == [
        "In digits the model has never touched 1 of its resources: unused.txt."
    ]
    assert json.loads((run.path / "usage.json").read_text())["digits"] == {
        "tools": {"hint": 0},
        "resources": {
            "used.txt": 50 * 48 + sum(row["source/digits/stale"] for row in run.steps),
            "unused.txt": 0,
        },
    }


def test_rescoring_shows_what_a_changed_reward_would_rank_otherwise(run):
    before = (run.path / "episodes.db").read_bytes()
    same = json.loads(freewheel("rescore", run.path, "--json", "--source=letters").stdout)
    assert (same["episodes"], same["changes"]) == (50 * 16, [])
    assert same["old_versions"] == same["new_versions"]

    flipped = json.loads(
        freewheel("rescore", run.path, "--json", "source.letters.reward.weights.reward=-1").stdout
    )
    assert flipped["changes"] and {change["source"] for change in flipped["changes"]} == {"letters"}
    stored = run.episodes(source="letters")
    for change in flipped["changes"]:
        group = [episode["reward"] for episode in stored if episode["group"] == change["group"]]
        assert change["new_reward"] == -change["old_reward"]
        assert change["new_rank"] == 1 + sum(reward < change["old_reward"] for reward in group)

    code = run.path.parent / "toy_envs.py"
    code.write_text(code.read_text().replace("text = episode.final_text", "text = self.made_in_reset"))
    assert "must read only `episode`" in freewheel("rescore", run.path, "--source=letters", status=1).stderr
    code.write_text(code.read_text().replace("self.made_in_reset", "episode.final_text[:1]"))
    shown = freewheel("rescore", run.path, "--source=letters").stdout
    assert f"version {same['old_versions'][0]} -> " in shown and f"-> {same['old_versions'][0]}" not in shown
    assert ": rank " in shown and (run.path / "episodes.db").read_bytes() == before


def test_an_episode_that_the_judge_fails_on_leaves_the_baseline(tmp_path):
    def flaky(body):
        size = len(body["messages"][1]["content"].encode())
        return (500, {}, {}) if size % 4 == 0 else verdict(1 + size % 7)

    with serving(flaky) as server:
        judge = {"url": server.url, "model": "m", "rubric": "r", "retries": 0}
        freewheel("train", write_recipe(tmp_path, "Graded", {"reward": {"judge": judge}}, run={"steps": 6}))
    run = RunFiles(tmp_path / "run")
    run.assert_counts_add_up()
    failed = run.episodes(state="failed")
    trained = run.episodes(state="trained")
    assert failed and all(episode["reward"] is None and "HTTP 500" in episode["error"] for episode in failed)
    assert all(episode["reward"] == episode["info"]["judge"][0]["score"] > 0 for episode in trained)
    assert sum(row["train/episodes"] for row in run.steps) == len(trained) < 6 * 8
