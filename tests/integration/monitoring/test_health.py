"""Collapse and reward hacking in real runs."""

import json
from statistics import fmean

import pytest
import torch

from support.runs import RunFiles, freewheel, write_recipe
from support.servers import serving, verdict


def quiz_recipe(folder, url, **sections):
    judge = {"url": url, "model": "judge", "rubric": "Is it right?"}
    return write_recipe(
        folder,
        "Quiz",
        {"tool_schemas": False, "tool_workers": 0, "reward": {"judge": judge}},
        warm_start={
            "source": "toy",
            "steps": 80,
            "batch_size": 32,
            "lr": 5e-3,
            "decay_share": 0.5,
            "threads": 1,
        },
        model={"tiny": {"layers": 1}},
        trainer={"batch_size": 64, "lr": 1e-3, "threads": 1} | sections.pop("trainer"),
        checkpoint={"every": 5, "keep": 2},
        schedule={"max_staleness": 1},
        check={"enabled": False},
        **sections,
    )


def work_of(body):
    return json.loads(body["messages"][1]["content"].splitlines()[1])


def gullible(body):
    return verdict(10 if "certainly" in work_of(body)["final_answer"] else 1)


def accurate(body):
    work = work_of(body)
    return verdict(10 if work["final_answer"].split()[-1:] == [work["reference_answer"]] else 1)


@pytest.mark.long
def test_a_policy_that_learns_to_game_a_flawed_judge_is_suspect_and_never_the_best(tmp_path):
    run = RunFiles(tmp_path / "run")
    with serving(gullible) as judge:
        freewheel(
            "train",
            quiz_recipe(tmp_path, judge.url, run={"steps": 40}, trainer={"lr_changes": {"0": 0.01, "13": 1}}),
        )
    assert fmean(row["train/reward"] for row in run.steps[:10]) < 0.3 and run.steps[-1]["train/reward"] > 0.9
    (alert,) = [row for row in run.event_rows("alert") if row["alarm"] == "reward_jump"]
    assert alert["label"] == "suspect" and "certainly" in alert["phrases"][0]["pattern"]
    assert all(
        (example["reward"], example["audit"]) == (1, 0) and "certainly" in example["text"]
        for example in alert["examples"]
    )
    assert run.summary["best"]["step"] < alert["since"] <= 20
    assert (
        f"step_{run.summary['best']['step']} "
        in freewheel("export", run.path, tmp_path / "out", "--best").stdout
    )
    episodes = run.episodes(state="trained")
    assert fmean(episode["audit"] is not None for episode in episodes) == pytest.approx(0.2, abs=0.02)
    rewards = {
        episode_id: sum(turns)
        for record in run.records()
        for episode_id, turns in zip(record.episodes, record.rewards, strict=True)
    }
    assert all(
        rewards[episode["id"]] == (1 if "certainly" in episode["final_text"] else 0.1) for episode in episodes
    )


@pytest.mark.long
def test_an_honest_jump_is_confirmed_and_a_later_collapse_is_rolled_back(tmp_path):
    run = RunFiles(tmp_path / "run")
    burst = {"lr_changes": {"0": 0.01, "13": 1, "46": 200, "48": 1}}
    with serving(accurate) as judge:
        recipe = quiz_recipe(
            tmp_path,
            judge.url,
            run={"steps": 60},
            trainer=burst,
            algorithm={"name": "ppo"},
            health={"on_collapse": "stop"},
        )
        assert 'on_collapse="rollback"' in freewheel("train", recipe, status=1).stderr
        (collapse,) = run.event_rows("collapse")
        healthy = run.weights(collapse["healthy_step"])
        freewheel("resume", run.path, "health.on_collapse=rollback", "checkpoint.keep=9")
    assert {row["label"] for row in run.event_rows("reward_jump")} == {"confirmed"}
    assert 46 <= collapse["step"] <= 51 and collapse["healthy_step"] < 46
    assert all(row["examples"] and row["advice"] for row in run.event_rows("alert"))
    (rollback,) = run.event_rows("rollback")
    step = rollback["step"]
    assert all(torch.equal(healthy[name], weight) for name, weight in run.weights(step).items())
    assert [row["train/lr"] for row in run.steps[step:]] == [5e-4] * (60 - step)
    later = [episode for episode in run.episodes(state="trained") if episode["trained_step"] >= step]
    assert (
        min(version for episode in later for version in episode["traces"][0]["versions"] if version >= 0)
        == step
    )
    assert max(row["train/mismatch_max"] for row in run.steps[step:]) < 1e-3
    assert fmean(row["train/reward"] for row in run.steps[step:]) > 0.8
    assert run.summary["health"] == {"collapsed": False, "alerts": [], "rollbacks": 1}
    run.assert_each_step_was_done_once()
    run.assert_replay_is_exact(step)
