"""Whole runs with teachers."""

import json
import os
import shutil
import signal
import tomllib

import psutil
import pytest
import tomli_w
from peft import AutoPeftModelForCausalLM
from pytest import approx

from freewheel.chat.renderer import Renderer
from freewheel.config.loading import load_recipe
from freewheel.teaching.hinted_traces import HintWriter

from support.delegating import talker_source
from support.models import action_logprobs, curt_model, plain_model, save_model
from support.runs import RunFiles, after_more_steps, freewheel, in_background, write_recipe
from support.teachers import teacher_server
from support.waiting import eventually

DEMONSTRATION = '<tool_call>\n{"name": "shout", "arguments": {"word": "%s"}}\n</tool_call>\n%s'


def assert_scored_by(teacher, episodes, show=lambda episode, trace: trace, temperature=1.0):
    is_adapter = (teacher / "adapter_config.json").exists()
    plain = AutoPeftModelForCausalLM.from_pretrained(teacher) if is_adapter else plain_model(teacher)
    assert episodes
    for episode in episodes:
        (trace,) = episode["traces"].traces
        expected = action_logprobs(plain, show(episode, trace), temperature)
        assert trace.teacher_logprobs.tolist() == approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("teacher", "ranks", "context_parallel", "lora"),
    [
        ("policy", 1, 1, False),
        pytest.param("policy", 1, 1, True, marks=pytest.mark.long),
        pytest.param("policy", 4, 2, False, marks=pytest.mark.long),
        pytest.param("start", 1, 1, False, marks=pytest.mark.long),
    ],
)
def test_a_self_teacher_gives_a_gradient_where_every_episode_fails(
    tmp_path, model, teacher, ranks, context_parallel, lora
):
    recipe = write_recipe(
        tmp_path,
        "Echo",
        source={"tool_schemas": False},
        run={"steps": 2, "patience": 1},
        model={"name": str(model)},
        rollout={"temperature": 0.8},
        algorithm={"teacher": teacher, "hint": "demonstration", "distill_loss": "forward-top-k"},
        trainer={"devices": ["cpu"] * ranks, "context_parallel": context_parallel},
        tools={"workers": 0},
        check={"enabled": False},
        checkpoint={"every": 1},
    )
    freewheel("train", recipe, *(["lora.rank=4"] if lora else []))
    run = RunFiles(tmp_path / "run")
    for row in run.steps:
        assert (row["train/reward"], row["train/teacher_share"], row["train/backward_episodes"]) == (0, 1, 8)
        assert row["train/grad_norm"] > 0
    writer = HintWriter(load_recipe(recipe).algorithm, Renderer.from_folder(model, {}, "model"))

    def with_hint(episode, trace):
        word = episode["task"]["word"]
        return writer.with_hint([trace], writer.encode(DEMONSTRATION % (word, word.upper()), 1000))[0]

    weights = run.checkpoints.find(1) if teacher == "policy" else model
    assert_scored_by(weights, run.episodes(step=2), with_hint, 0.8)
    if teacher == "start":
        plan = json.loads(freewheel("plan", run.path, "--devices", 2, "--steps", 5, "--json").stdout)
        measured = run.summary["costs"]["teacher 'start'"]["teacher_seconds"]
        assert plan["costs"]["teacher_seconds"] == measured > 0
    if lora:
        return
    if ranks == 1:
        run.assert_replay_is_exact(0, model)
        return
    replayed = run.replay(0, model).policy.model.state_dict()
    for name, weight in plain_model(run.checkpoints.find(2)).state_dict().items():
        assert (replayed[name] - weight).abs().mean() < 1e-5  # a step moves each by about 3e-3


@pytest.mark.long
def test_a_teacher_scores_trained_sub_agents_beside_credit_by_turn(tmp_path):
    model = curt_model(tmp_path)
    teacher = save_model(tmp_path / "teacher", "qwen3", seed=1)
    recipe = write_recipe(
        tmp_path,
        source=talker_source(),
        model=model,
        run={"steps": 2},
        rollout={"max_turns": 2, "max_turn_tokens": 12},
        algorithm={"name": "gigpo", "teacher": "./teacher", "distill_loss": "top-k"},
        tools={"workers": 0},
        check={"enabled": False},
    )
    freewheel("train", recipe)
    run = RunFiles(tmp_path / "run")
    roots = run.episodes(state="trained")
    spawned = [sub_episode for root in roots for sub_episode in root["sub_episodes"]]
    assert_scored_by(teacher, roots)
    assert_scored_by(teacher, [episode for episode in spawned if episode["agent"] == "helper"])
    frozen = [episode["traces"].traces for episode in spawned if episode["agent"] == "frozen"]
    assert frozen and not any(trace.teacher_logprobs for traces in frozen for trace in traces)
    run.assert_replay_is_exact(0, tmp_path / model["name"])


def teacher_process(controller):
    """The child of the fork server that started last, which is the teacher's own."""
    processes = psutil.Process(controller.pid).children()
    fork_server = max(
        (process for process in processes if process.children()), key=psutil.Process.create_time
    )
    return fork_server.children()[0]


@pytest.mark.long
def test_each_source_learns_from_its_own_teacher_through_outages_and_a_resume(tmp_path, model_folders):
    student = model_folders["qwen3"]
    near = save_model(tmp_path / "near", "qwen3", seed=1)
    recipe = write_recipe(
        tmp_path,
        run={"steps": 10_000},
        model={"name": str(student)},
        algorithm={"name": "distill", "teacher": "big"},
        tools={"workers": 0},
        check={"enabled": False},
        checkpoint={"every": 10_000},
    )
    table = tomllib.loads(recipe.read_text())
    table["source"].append(table["source"][0] | {"name": "other", "teacher": "./near"})
    run = RunFiles(tmp_path / "run")
    with teacher_server(model_folders["llama"], "sglang") as server:
        recipe.write_text(tomli_w.dumps(table | {"models": {"big": {"url": server.url, "model": "big"}}}))
        with in_background(recipe) as controller:
            after_more_steps(run, controller)
            server.status = 503
            eventually(lambda: run.events("teacher_paused"))
            server.status = None
            eventually(lambda: run.events("teacher_resumed"))
            os.kill(teacher_process(controller).pid, signal.SIGKILL)
            eventually(lambda: any("teacher" in message for message in run.events("restart")))
            after_more_steps(run, controller, 4)
        done = len(run.steps)
    assert_scored_by(model_folders["llama"], run.episodes(state="trained", source="toy"))
    assert_scored_by(near, run.episodes(state="trained", source="other"))

    # The steps so far are redone from the log, with neither teacher.
    shutil.rmtree(near)
    freewheel("resume", run.path, f"run.steps={done + 3}", "algorithm.name=grpo", "source.other.teacher=")
    assert run.events("replayed")
    run.assert_each_step_was_done_once()
    run.assert_replay_is_exact(0, student)
    assert "train/teacher_kl" in run.steps[done - 1] and "train/teacher_kl" not in run.steps[-1]
    assert not any(row["schedule/failed"] for row in run.steps)
