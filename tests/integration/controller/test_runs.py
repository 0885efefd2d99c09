"""Whole runs, with real worker processes and a real model."""

import json
import os
import signal
import sqlite3

import psutil
import pytest
from pytest import approx
from safetensors.torch import load_file
from transformers import AutoTokenizer

import freewheel as fw

from support.models import curt_model, plain_logprobs, plain_model, save_model
from support.runs import RunFiles, freewheel, in_background, is_gone, write_recipe
from support.toy_envs import Echo
from support.waiting import eventually

STEPS = 12


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """PPO on long, ragged, multi-turn episodes, with two engines and two updates a batch."""
    folder = tmp_path_factory.mktemp("async")
    recipe = write_recipe(
        folder,
        "Chatter",
        source={"options": {"wait": 0.05}, "reward": {"solved": "reward"}},
        model=curt_model(folder),
        run={"steps": STEPS},
        rollout={"max_turns": 3, "max_turn_tokens": 40},
        algorithm={"name": "ppo"},
        trainer={"minibatches": 2, "warmup_steps": 3, "lr": 1e-3, "threads": 2},
        engine={"workers": 2},
        schedule={"max_staleness": 2},
        checkpoint={"every": 4, "keep": 4},
        eval=[{"every": 4, "max_tasks": 4}],
    )
    files = RunFiles(folder / "run")
    files.output = freewheel("train", recipe).stdout
    return files


def test_the_run_folder(run):
    run.assert_counts_add_up()
    assert (run.summary["status"], run.summary["steps"], run.summary["format"]) == ("finished", STEPS, 2)
    assert run.summary["episodes"]["trained"] == 8 * STEPS
    assert [row["step"] for row in run.steps] == list(range(1, STEPS + 1))
    for name in "reward entropy clip_fraction grad_norm explained_variance turns staleness_max".split():
        assert all(f"train/{name}" in row for row in run.steps)
    assert max(row["train/turns"] for row in run.steps) > 2
    assert max(row["train/mismatch_max"] for row in run.steps) < 1e-3
    assert run.checkpoints.steps() == [0, 4, 8, 12]
    assert all(word in run.output for word in (f"step {STEPS}/{STEPS}", "left", "val", "staleness", "tok/s"))
    assert not any(
        psutil.pid_exists(pid) for role in ("trainer", r"engine \d", "evaluator") for pid in run.pids(role)
    )


def sampled_versions(episode):
    return [version for trace in episode["traces"] for version in trace["versions"] if version >= 0]


def test_training_lags_within_the_staleness_bound(run):
    episodes = run.episodes(state="trained")
    assert 1 <= max(episode["trained_step"] - 1 - min(sampled_versions(episode)) for episode in episodes) <= 2


def test_each_token_has_the_log_probability_of_the_version_that_sampled_it(run):
    traces = [trace for episode in run.episodes() for trace in episode["traces"]]
    checked = 0
    for version in (0, 4, 8):
        model = plain_model(run.checkpoints.find(version))
        for trace in traces:
            positions = [index for index, sampled_by in enumerate(trace["versions"]) if sampled_by == version]
            if not positions:
                continue
            expected = plain_logprobs(model, trace["tokens"])[[index - 1 for index in positions]]
            assert [trace["logprobs"][index] for index in positions] == approx(expected.tolist(), abs=1e-3)
            checked += len(positions)
    # This only shows that tokens were compared. How many these three versions sample depends on timing.
    assert checked > 100


def test_an_evaluation_scores_one_version_and_logs_at_its_step(run):
    steps = [row["step"] for row in run.evaluations]
    assert (steps[0], steps[-1]) == (0, STEPS)
    assert len(steps) + len(run.events("eval_skipped")) == 4
    for row in run.evaluations:
        episodes = run.episodes(evaluation="val", step=row["step"])
        assert {version for episode in episodes for version in sampled_versions(episode)} == {row["step"]}
        assert row["eval/val/reward"] == approx(sum(episode["reward"] for episode in episodes) / 4)


@pytest.mark.parametrize("start", [0, 8])
def test_replaying_the_log_from_a_checkpoint_gives_the_same_weights(run, start):
    run.assert_replay_is_exact(start)


def chosen_step(run):
    """The rewards are random, so now and then the score falls and an earlier step is preferred."""
    return run.summary["export"]["step"]


def test_export_loads_in_plain_transformers(run, tmp_path):
    freewheel("export", run.path, tmp_path / "out")
    assert "won't be overwritten" in freewheel("export", run.path, tmp_path / "out", status=2).stderr
    assert (
        "It has: 0, 4, 8, 12" in freewheel("export", run.path, tmp_path / "x", "--step", 5, status=2).stderr
    )
    assert load_file(tmp_path / "out/value_head.safetensors")["value_head.weight"].shape == (1, 64)
    assert not any("value" in name for name in load_file(tmp_path / "out/model.safetensors"))
    assert not (tmp_path / "out/optimizer.safetensors").exists()
    episode = run.episodes(evaluation="val", step=chosen_step(run))[0]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = tokenizer.apply_chat_template(
        episode["messages"][:1], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = plain_model(tmp_path / "out").generate(**prompt, max_new_tokens=3, do_sample=False)[0].tolist()
    assert tokens == episode["traces"][0]["tokens"][: len(tokens)]


def test_the_episodes_command(run):
    rows = [json.loads(line) for line in freewheel("episodes", run.path, "--jsonl").stdout.splitlines()]
    assert len(rows) == run.summary["episodes"]["started"]
    keys = "id source task_id task group state ending trained_step reward reward_parts messages traces"
    assert set(keys.split()) <= rows[0].keys()
    assert rows[0]["traces"][0].keys() == {"tokens", "action_mask", "logprobs", "versions"}
    assert all(len({*map(len, trace.values())}) == 1 for row in rows for trace in row["traces"])
    assert any("\x1b" in message["content"] for row in rows for message in row["messages"])
    text = freewheel("episodes", run.path, "--last", 1000).stdout
    assert "\x1b" not in text and "\\x1b" in text
    assert freewheel("episodes", run.path, "--step", 3, "--last", 99).stdout.count("trained at step 3") == 8


def test_the_eval_command_scores_the_checkpoint_that_the_run_names(run, tmp_path):
    (evaluation,) = [row for row in run.evaluations if row["step"] == chosen_step(run)]
    scores = json.loads(freewheel("eval", run.path, "eval.val.samples=2", "--json", cwd=tmp_path).stdout)[
        "val"
    ]
    assert scores["reward_parts/reward"] == approx(evaluation["eval/val/reward_parts/reward"])
    assert scores["episodes"] == 8 and "pass@2" in scores
    assert scores["reward_low"] <= scores["reward"] <= scores["reward_high"]


@pytest.mark.long
def test_sync_mode_learns_with_no_lag_from_python(tmp_path):
    recipe = write_recipe(
        tmp_path,
        run={"steps": 25},
        checkpoint={"every": 5, "keep": 2},
        store={"keep_steps": 0},
        trainer={"threads": 1},
    )
    summary = fw.train(recipe, {"schedule.mode": "sync", "trainer.batch_size": 32, "engine.threads": 1})
    run = RunFiles(tmp_path / "run")
    assert summary == run.summary
    run.assert_counts_add_up()
    assert {row["train/staleness_max"] for row in run.steps} == {0}
    # The bounds are absolute, since the policy may settle on spelling out a special token, of which only
    # 58% are letters. That is barely 0.3 over a first step's usual 0.25.
    assert run.steps[0]["train/reward"] < 0.35 and run.steps[-1]["train/reward"] > 0.55
    # Retention keeps what a replay from the oldest checkpoint needs, and nothing older.
    assert {episode["trained_step"] for episode in run.episodes()} == set(range(21, 26))
    assert not psutil.Process().children()


# A trainer that never generates can be frozen without holding up any episode.
IDLE_TRAINER = {"schedule": {"mode": "async"}, "check": {"enabled": False}}


def test_tokens_are_sampled_while_the_trainer_is_in_a_step(tmp_path):
    def count(table):
        with sqlite3.connect(run.path / "episodes.db") as db:
            return db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]

    gate = tmp_path / "gate"
    run = RunFiles(tmp_path / "run")
    recipe = write_recipe(tmp_path, "Gated", {"options": {"gate": str(gate)}}, **IDLE_TRAINER)
    with in_background(recipe) as process:
        eventually(gate.with_suffix(".reached").exists)
        (trainer,) = run.pids("trainer")
        os.kill(trainer, signal.SIGSTOP)  # so its first step lasts until it is woken
        gate.touch()
        eventually(lambda: count("steps") == 1 and count("episodes") == 24)  # 8 began after the step did
        assert not run.steps
        os.kill(trainer, signal.SIGCONT)
        assert process.wait() == 0
    assert run.steps[1]["train/staleness_max"] == 1


def test_an_episode_continues_across_a_sync(tmp_path):
    run = RunFiles(tmp_path / "run")
    source = {"options": {"gate": str(tmp_path / "gate"), "folder": str(tmp_path)}, "max_turns": 2}
    source |= {"max_turn_tokens": 200, "max_episode_tokens": 512, "tool_workers": 0}
    recipe = write_recipe(tmp_path, "Straddler", source, model=curt_model(tmp_path), **IDLE_TRAINER)
    with in_background(recipe) as process:
        eventually((tmp_path / "gate.reached").exists)
        (trainer,) = run.pids("trainer")
        os.kill(trainer, signal.SIGSTOP)  # so the second batch takes its first turn under version 0
        (tmp_path / "gate").touch()
        eventually(lambda: len(list(tmp_path.glob("spoke-*"))) == 8)
        os.kill(trainer, signal.SIGCONT)
        assert process.wait() == 0
    # By id, since episodes that start later may be trained on before these.
    held = [episode for episode in run.episodes(state="trained") if 8 <= episode["id"] < 16]
    assert len(held) == 8
    # For the same reason, their second turns may come after more than one sync.
    assert all(min(sampled_versions(episode)) == 0 < max(sampled_versions(episode)) for episode in held)
    assert all(len(episode["traces"]) == 1 for episode in held)


@pytest.mark.parametrize(
    "sent_signal",
    [pytest.param(signal.SIGSTOP, marks=pytest.mark.long), signal.SIGKILL],
    ids=["stopped", "killed"],
)
def test_training_goes_on_without_the_evaluator(tmp_path, sent_signal):
    (tmp_path / "open").touch()
    gate = tmp_path / "gate"
    run = RunFiles(tmp_path / "run")
    recipe = write_recipe(
        tmp_path,
        "Gated",
        {"options": {"gate": str(tmp_path / "open")}},
        run={"steps": 8},
        check={"enabled": False},
        evaluator={"timeout": 3.0} if sent_signal == signal.SIGSTOP else {},
        eval=[{"every": 2, "options": {"gate": str(gate)}}],
    )
    with in_background(recipe) as process:
        (evaluator,) = eventually(lambda: run.pids("evaluator"))
        os.kill(evaluator, sent_signal)
        eventually(lambda: len(run.steps) == 8)
        assert not run.evaluations
        gate.touch()
        assert process.wait() == 0
    assert [row["step"] for row in run.evaluations] == [0, 8]
    assert len(run.events("eval_skipped")) == 3
    assert not psutil.pid_exists(evaluator)
    failures = len(run.events("evaluator_failed"))
    if sent_signal == signal.SIGKILL:
        assert failures == 1
    else:  # on a busy machine, its replacement can exceed so short a time-out too
        assert failures >= 1


@pytest.mark.parametrize(
    ("target", "sent_signal", "status"),
    [
        ("controller", signal.SIGKILL, None),
        pytest.param("controller", signal.SIGINT, "stopped", marks=pytest.mark.long),
        ("engine", signal.SIGKILL, "failed"),
    ],
)
def test_no_worker_outlives_the_run(tmp_path, target, sent_signal, status):
    run = RunFiles(tmp_path / "run")
    with in_background(
        write_recipe(tmp_path, "Chatter", run={"steps": 10_000}, eval=[{}], health={"max_restarts": 0})
    ) as process:
        eventually(lambda: run.steps and run.pids("evaluator"))
        workers = psutil.Process(process.pid).children(recursive=True)
        os.kill(run.pids("evaluator")[0], signal.SIGSTOP)
        os.kill(process.pid if target == "controller" else run.pids(target)[0], sent_signal)
        errors = process.communicate()[1]
        assert len(workers) == 7  # with two that fork, and two for the environment
        eventually(lambda: all(map(is_gone, workers)))
    if status:
        assert process.returncode == 1 and len(errors.splitlines()) == 1
        assert run.summary["status"] == status and run.summary["episodes"]["unused"] > 0
        run.assert_counts_add_up()


def test_failures_and_long_prompts_are_counted_and_never_trained_on(tmp_path):
    source = {"reward": {"weights": {"rewrad": 0.0}}}
    recipe = write_recipe(tmp_path, "Flaky", source, run={"steps": 12}, schedule={"stragglers": "wait"})
    assert "Did you mean 'reward'?" in freewheel("train", recipe).stdout
    run = RunFiles(tmp_path / "run")
    run.assert_counts_add_up()
    assert run.summary["skipped_tasks"] == 1 and "train-4" in run.events("task_skipped")[0]
    failed = run.episodes(state="failed")
    trained = run.episodes(state="trained")
    assert failed and all(
        episode["reward"] is None and "the grader is down" in episode["error"] for episode in failed
    )
    assert not {"train-3", "train-4"} & {episode["task_id"] for episode in trained}
    assert len({episode["group"] for episode in trained}) == 24 and len(trained) < 24 * 4


def test_a_run_in_which_everything_fails_stops_with_the_cause(tmp_path):
    errors = freewheel("train", write_recipe(tmp_path, "Broken"), status=1).stderr
    assert "KeyError: 'answr'" in errors and "toy_envs.py, line" in errors
    run = RunFiles(tmp_path / "run")
    run.assert_counts_add_up()
    episode = run.episodes(state="failed")[0]
    heading, frame, source, *_, error = episode["traceback"].splitlines()
    assert heading.startswith("Traceback") and "toy_envs.py" in frame and "answr" in source
    label = f"[source.toy, episode {episode['id']}, task {episode['task_id']}]"
    assert f"{label} {error}\n" in (run.path / "logs" / "tracebacks.log").read_text()
    assert source in freewheel("episodes", run.path, "--id", episode["id"]).stdout


@pytest.mark.long
def test_a_run_that_never_earns_a_useful_reward_says_so_and_stops(tmp_path):
    recipe = write_recipe(
        tmp_path, "Hopeless", run={"steps": 1000, "patience": 5}, algorithm={"filter_groups": True}
    )
    assert "every episode scored 0" in freewheel("train", recipe, status=1).stderr
    run = RunFiles(tmp_path / "run")
    run.assert_counts_add_up()
    assert (run.summary["status"], run.summary["steps"]) == ("failed", 5)
    assert len(run.events("no_signal")) == len(run.events("short_batch")) == 1


def test_a_model_that_only_a_worker_can_refuse_leaves_the_run_folder_free(tmp_path):
    encoder = save_model(tmp_path / "bert", "bert", is_decoder=False)
    recipe = write_recipe(tmp_path, model={"name": str(encoder)})
    assert "depend on later tokens" in freewheel("train", recipe, status=2).stderr
    assert not (tmp_path / "run").exists()


def chat_row(word):
    call = {"type": "function", "function": {"name": "shout", "arguments": json.dumps({"word": word})}}
    return {
        "messages": [
            {"role": "user", "content": word},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": word.upper()},
            {"role": "assistant", "content": word.upper()},
        ]
    }


@pytest.mark.parametrize(
    "origin",
    [
        {"source": "toy", "optimizer": "muon", "excerpt_steps": 10},
        pytest.param({"data": "chat.jsonl"}, marks=pytest.mark.long),
    ],
)
def test_a_warm_start_teaches_the_tool_and_is_cached(tmp_path, origin):
    rows = [chat_row(task["word"]) for task in Echo.tasks("train", {})]
    (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = write_recipe(
        tmp_path,
        "Echo",
        {"tool_schemas": False},
        run={"steps": 1},
        rollout={"max_turn_tokens": 30, "temperature": 0.1},
        trainer={"threads": 1},
        warm_start={"steps": 60, "lr": 5e-3} | origin,
        eval=[{}],
    )
    assert "warm start" in freewheel("train", recipe).stdout
    run = RunFiles(tmp_path / "run")
    assert run.evaluations[0]["eval/val/reward"] == 1
    assert (run.steps[0]["tools/shout/calls"], run.steps[0]["tools/shout/errors"]) == (8, 0)
    again = freewheel("eval", recipe, "trainer.lr=1", cwd=tmp_path)
    assert "cached warm start" in again.stderr and "mean reward 1.000" in again.stdout
    if "data" in origin:
        (tmp_path / "chat.jsonl").write_text(json.dumps(rows[0]))
        assert "mean reward 0.500" in freewheel("eval", recipe, cwd=tmp_path).stdout


@pytest.mark.long
def test_what_init_writes_trains(tmp_path):
    freewheel("init", tmp_path / "shop")
    small = ["model.name=tiny", "run.steps=1", "rollout.max_turn_tokens=4", "eval.val.max_tasks=2"]
    freewheel("train", "shop/recipe.toml", *small, cwd=tmp_path)
    (folder,) = (tmp_path / "runs").iterdir()
    assert RunFiles(folder).summary["episodes"]["trained"] == 16
    assert "train/reward_parts/looked_up" in RunFiles(folder).steps[0]


@pytest.mark.long
def test_what_init_writes_learns_with_its_own_model(tmp_path):
    freewheel("init", tmp_path / "shop")
    freewheel("train", "shop/recipe.toml", "run.dir=run", cwd=tmp_path)
    first, *_, last = RunFiles(tmp_path / "run").evaluations
    assert last["eval/val/reward"] >= first["eval/val/reward"] + 0.5
