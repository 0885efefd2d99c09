"""Whole runs whose episodes rollout workers play."""

import pytest

from support.delegating import talker_source
from support.models import curt_model
from support.runs import RunFiles, freewheel, write_recipe

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


def train(folder, env, source, **sections):
    sections["rollout"] = {"workers": 2, "max_turns": 2} | sections.get("rollout", {})
    sections.setdefault("model", curt_model(folder))
    recipe = write_recipe(folder, env, source, tools={"workers": 0}, check={"enabled": False}, **sections)
    freewheel("train", recipe)
    run = RunFiles(folder / "run")
    run.assert_each_step_was_done_once()
    assert list(run.path.glob("episodes/0/*.bin"))
    return run


def test_two_ranks_that_also_generate_train_on_sub_agents_of_which_one_is_frozen(tmp_path):
    sections = {
        "trainer": {"workers": 2, "threads": 1},
        "schedule": {"mode": "sync"},
        "engine": {"workers": 0},
    }
    run = train(tmp_path, "Numbered", talker_source(wait=0.0, tasks=50), **sections)
    run.assert_trees_are_whole(max_staleness=0)
    assert max(row["train/mismatch_max"] for row in run.steps) < 1e-3
    assert all(row["engine/tokens_per_second"] > 0 for row in run.steps)


def test_routing_replay_and_top_p_are_exact_and_a_resume_needs_no_workers(tmp_path):
    run = train(
        tmp_path,
        "Chatter",
        {},
        model={"name": "tiny-moe"},
        rollout={"top_p": 0.9},
        trainer={"routing_replay": True},
        checkpoint={"every": 2, "keep": 9},
        eval=[{"every": 4, "max_tasks": 2}],
    )
    freewheel("resume", run.path, "run.steps=6", "rollout.workers=0")
    run.assert_each_step_was_done_once()
    run.assert_replay_is_exact(2)
    assert run.worst_mismatch < 1e-4
    assert all(row["traces"].traces[0].route_width for row in run.episodes(state="trained"))
    assert [row["step"] for row in run.evaluations] == [0, 4, 6]
