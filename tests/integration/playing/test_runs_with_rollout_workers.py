"""Whole runs whose episodes rollout workers play."""

import json
import shutil
import tomllib

import pytest
import tomli_w

from freewheel.dashboard.episodes import details
from freewheel.dashboard.run_reader import RunReader
from freewheel.image import images_in
from freewheel.store.folder import RunFolder

from support.delegating import talker_source
from support.models import curt_model
from support.paths import SUPPORT
from support.runs import RunFiles, freewheel, write_recipe
from support.vision import save_vision_model
from support.workers import stand_in_program

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


def train(folder, env, source, **sections):
    sections["rollout"] = {"workers": 2, "max_turns": 2} | sections.get("rollout", {})
    sections["model"] = sections.get("model") or curt_model(folder)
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
    costs = json.loads(freewheel("plan", run.path, "--devices", 2, "--steps", 5, "--json").stdout)["costs"]
    playing = [run.summary["costs"][f"rollout worker {index}"]["turn_seconds"] for index in range(2)]
    assert costs["turn_seconds"] * (1 - costs["controller_share"]) == pytest.approx(sum(playing) / 2)


def test_a_report_of_a_copy_without_its_episode_files_says_what_it_lacks(tmp_path):
    run = train(tmp_path, "Chatter", {})
    report = tmp_path / "report.html"
    assert freewheel("dashboard", run.path, "--html", report).stderr == ""
    shutil.rmtree(run.path / "episodes")
    warning = freewheel("dashboard", run.path, "--html", report).stderr
    assert warning.startswith("warning: run: The report leaves out episodes that can't be read. episodes/0/")
    assert ".bin is missing, and episodes.db refers to it" in report.read_text()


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


def test_images_reach_the_trainer_and_the_dashboard_beside_a_source_with_a_teacher(tmp_path):
    model = save_vision_model(tmp_path / "model", "idefics3")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(4, 260, 3))}))
    sources = [
        {"name": "album", "env": f"{SUPPORT}/picture_envs.py:Album", "tool_schemas": False, "teacher": ""},
        {"name": "echo", "env": f"{SUPPORT}/toy_envs.py:Echo", "tool_schemas": False},
    ]
    recipe = write_recipe(
        tmp_path,
        model={"name": str(model)},
        run={"steps": 2},
        rollout={"workers": 2, "max_turns": 3, "max_episode_tokens": 400},
        vision={"processor": {"do_image_splitting": False, "max_image_size": {"longest_edge": 24}}},
        algorithm={"teacher": "policy", "hint": "demonstration"},
        tools={"workers": 0},
        check={"enabled": False},
    )
    recipe.write_text(tomli_w.dumps(tomllib.loads(recipe.read_text()) | {"source": sources}))
    freewheel("train", recipe)
    run = RunFiles(tmp_path / "run")
    run.assert_each_step_was_done_once()
    assert {"rollout worker 0", "rollout worker 1"} < run.summary["workers"].keys()
    assert run.worst_mismatch < 1e-6
    taught = run.episodes(state="trained", source="echo")
    assert taught and all(row["traces"].traces[0].teacher_logprobs for row in taught)
    (album, *_) = run.episodes(state="trained", source="album")
    shown = details(RunReader(RunFolder(run.path), "run"), album["id"], False)["images"]
    assert shown and set(shown.values()) >= {image.url for image in images_in(album["messages"])}


def test_servers_that_share_the_trainers_devices_sleep_and_wake(tmp_path):
    engine = {"kind": "sglang", "program": stand_in_program(tmp_path)}
    run = train(tmp_path, "Chatter", {"options": {"wait": 0.3}}, engine=engine, schedule={"mode": "hybrid"})
    assert run.pids("lent engine") and not run.events("restart")
    assert run.worst_mismatch < 1e-6
