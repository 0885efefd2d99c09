"""Whole runs whose groups are scored together."""

import json
from collections import defaultdict
from pathlib import Path

import pytest

import support.group_envs
from support.runs import RunFiles, after_more_steps, freewheel, in_background, write_recipe
from support.waiting import eventually


def recipe_with(folder, steps, **options):
    source = {"env": "support.group_envs:Tied", "options": options, "reward": {"weights": {"place": 0.5}}}
    algorithm = {"filter_groups": True}
    return write_recipe(
        folder, source=source, run={"steps": steps}, algorithm=algorithm, schedule={"max_staleness": 1}
    )


@pytest.fixture(autouse=True)
def support_is_importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(support.group_envs.__file__).parents[1]), prepend=":")


def assert_trained_groups_were_scored_as_trained(run):
    groups = defaultdict(list)
    for episode in run.episodes(state="trained"):
        groups[episode["group"]].append(episode)
    assert groups
    for group in groups.values():
        assert sorted(episode["reward"] for episode in group) == [1.0, 1.5, 2.0, 2.5]
        for episode in group:
            assert set(episode["info"]["siblings"]) == {f"sibling-{other['id']}" for other in group}
    run.assert_counts_add_up()


@pytest.mark.long
def test_a_run_trains_on_the_group_reward_and_rescoring_gives_the_same(tmp_path):
    freewheel("train", recipe_with(tmp_path, 4))
    run = RunFiles(tmp_path / "run")
    assert_trained_groups_were_scored_as_trained(run)
    assert [row["train/reward_parts/place"] for row in run.steps] == [1.5] * 4
    assert all(row["train/backward_episodes"] == 8 for row in run.steps)
    assert json.loads(freewheel("rescore", run.path, "--json").stdout)["changes"] == []
    doubled = json.loads(freewheel("rescore", run.path, "--json", "source.toy.options.step=2").stdout)
    assert {change["new_reward"] for change in doubled["changes"]} == {2.0, 3.0, 4.0}


@pytest.mark.long
def test_an_outage_of_the_group_reward_pauses_the_source_and_a_kill_loses_no_count(tmp_path):
    down = tmp_path / "down"
    run = RunFiles(tmp_path / "run")
    with in_background(str(recipe_with(tmp_path, 10_000, down=str(down), wait=0.05))) as controller:
        after_more_steps(run, controller, 8)
        down.touch()
        eventually(lambda: run.events("source_paused"))
        assert "the ranker is down" in run.events("source_paused")[0]
        down.unlink()
        eventually(lambda: run.events("source_resumed"))
        after_more_steps(run, controller)
    freewheel("resume", run.path, f"run.steps={len(run.steps) + 4}")
    assert_trained_groups_were_scored_as_trained(run)
    failed = run.episodes(state="failed")
    assert failed and all(row["reward"] is None and "group's reward failed" in row["error"] for row in failed)
