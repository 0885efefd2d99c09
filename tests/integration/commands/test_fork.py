"""A fork goes on as its parent would have, and needs nothing of the parent afterwards."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import freewheel as fw
from freewheel.cli.app import app
from freewheel.commands.export.run import export_policy
from freewheel.commands.fork import run as fork_command
from freewheel.commands.fork.run import create_fork
from freewheel.config.loading import load_recipe
from freewheel.controller.step_plan import plan_step
from freewheel.model.policy import Policy
from freewheel.startup.task_state import TASK_STATE_FILE, save_task_state
from freewheel.store.files import append_lines, write_json
from freewheel.store.folder import RunFolder
from freewheel.store.format import FORMAT
from freewheel.store.reading import open_to_read
from freewheel.store.run_store import RunStore
from freewheel.trainer.trainer import Trainer

from support.runs import TOY_ENVS, RunFiles, write_recipe

STEP = 2


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """It has every kind of state: Adam's moments, a critic, a moving average and a reference."""
    folder = tmp_path_factory.mktemp("forked")
    recipe = write_recipe(
        folder,
        algorithm={"name": "ppo", "objective": "ewma", "kl_weight": 0.1},
        trainer={"warmup_steps": 4, "threads": 1, "dtype": "float32"},
        schedule={"mode": "sync"},
        engine={"workers": 0},
        tools={"workers": 0},
        check={"enabled": False},
        checkpoint={"every": STEP},
    )
    fw.train(recipe)
    return RunFiles(folder / "run")


@pytest.fixture
def copy(parent, tmp_path):
    return RunFolder(shutil.copytree(parent.path, tmp_path / "copy"))


def fork_of(run, *overrides, step=STEP):
    """The folder as it is before the fork's first step."""
    folder = RunFolder(run.path.with_name(f"{run.path.name}-fork"))
    create_fork(run, folder, step, overrides)
    return folder


def table(folder, query):
    with closing(open_to_read(folder.episodes)) as db:
        return [tuple(row) for row in db.execute(query)]


def note(folder, name):
    return json.loads(table(folder, f"SELECT value FROM notes WHERE name = '{name}'")[0][0])


def tasks_of(run, step):
    return [episode["task_id"] for episode in run.episodes(step=step)]


def assert_takes_the_parents_steps(parent, fork, files):
    """The parent's own recipe, starting model and checkpoint, on the episodes that the fork sampled."""
    recipe = load_recipe(parent.path)
    policy = Policy(parent.path / "base", torch.device("cpu"), torch.float32, recipe.lora)
    trainer = Trainer(policy, recipe.trainer, recipe.algorithm, torch.float32)
    trainer.restore(parent.checkpoints.find(STEP))
    with closing(RunStore(RunFolder(fork.path))) as run_store:
        for step in (3, 4):
            episodes = run_store.ledger.episodes(run_store.steps.find(step).episodes)
            trainer.step(plan_step(recipe, step, episodes, 1, 1.0), [episode.traces for episode in episodes])
    expected = fork.path.with_name("expected")
    trainer.copy_state().write(expected)
    for name in files:
        folders = (expected, fork.checkpoints.find(4), fork.checkpoints.find(STEP))
        wanted, found, before = (load_file(folder / f"{name}.safetensors") for folder in folders)
        assert wanted.keys() == found.keys()
        assert all(torch.equal(wanted[key], found[key]) for key in wanted), name
        assert not all(torch.equal(before[key], found[key]) for key in wanted), name


def test_a_fork_takes_its_parents_step_though_the_parent_is_gone(parent, copy, tmp_path, monkeypatch):
    def delete_then_train(*arguments, **options):
        shutil.rmtree(copy.path)
        monkeypatch.setenv("FREEWHEEL_CACHE", str(tmp_path / "cache"))
        return train_in(*arguments, **options)

    train_in = fork_command.train_in
    monkeypatch.setattr(fork_command, "train_in", delete_then_train)
    result = CliRunner().invoke(app, ["fork", str(copy.path), str(tmp_path / "new"), "--step", str(STEP)])
    assert result.exit_code == 0, result.exception
    fork = RunFiles(tmp_path / "new")
    assert not (tmp_path / "cache" / "models").exists()
    assert fork.events("forked") == [f"Forked from step {STEP} of {copy.path}."] and not fork.events(
        "resumed"
    )
    assert fork.steps[:STEP] == parent.steps[:STEP] and len(fork.steps) == 4
    assert not any("health/conditions_changed" in row for row in fork.steps)
    assert [tasks_of(fork, step) for step in (3, 4)] == [tasks_of(parent, step) for step in (3, 4)]
    assert [row["train/lr"] for row in fork.steps] == [row["train/lr"] for row in parent.steps]
    assert fork.summary["episodes"]["trained"] == fork.summary["episodes"]["started"] == 16

    assert_takes_the_parents_steps(parent, fork, ["model", "optimizer", "value_head", "average"])
    assert export_policy(fork.path, tmp_path / "export", 4).step == 4


def test_the_parent_is_untouched_and_the_changes_are_named(copy):
    def contents():
        return {path: path.read_bytes() for path in copy.path.rglob("*") if path.is_file()}

    before = contents()
    fork = fork_of(copy, "trainer.lr=1e-4", "rollout.temperature=0.5", "run.seed=3")
    assert contents() == before
    (event,) = RunFiles(fork.path).event_rows("forked")
    assert "trainer.lr is 0.0001, and was 0.003." in event["changes"]
    assert json.loads(fork.fork.read_text()) == {"format": FORMAT, "parent": str(copy.path), "step": STEP}
    assert load_recipe(fork.path).run.dir == str(fork.path)
    assert fork.checkpoints.steps() == [STEP] and fork.checkpoints.find_damage(STEP) is None
    assert table(fork, "SELECT max(step), sum(episodes) FROM attempts") == table(
        copy, f"SELECT max(step), sum(episodes) FROM attempts WHERE step <= {STEP}"
    )


def test_a_reference_inside_the_parent_is_copied(copy):
    fork = fork_of(copy, f"algorithm.reference={copy.checkpoints.path(4)}")
    reference = load_recipe(fork.path).algorithm.reference
    assert reference == str(fork.path / "reference") and not (fork.path / "base").exists()
    weights = "model.safetensors"
    assert (fork.path / "reference" / weights).read_bytes() == (
        copy.checkpoints.path(4) / weights
    ).read_bytes()


def test_a_new_kl_term_is_against_the_weights_of_step_0(copy):
    copy.recipe.write_text(copy.recipe.read_text().replace("kl_weight = 0.1", "kl_weight = 0.0"))
    start = shutil.move(copy.path / "base", copy.path.parent)
    fork = fork_of(copy, "algorithm.kl_weight=0.1")
    found, wanted = (load_file(f"{folder}/model.safetensors") for folder in (fork.path / "base", start))
    assert all(torch.equal(found[key], wanted[key]) for key in wanted)
    shutil.rmtree(fork.path)
    shutil.rmtree(copy.checkpoints.path(0))
    with pytest.raises(fw.InputError, match="no longer has the model that it started from"):
        fork_of(copy, "algorithm.kl_weight=0.1")
    assert not list(copy.path.parent.glob("*fork*"))


def test_a_new_source_joins_at_the_others_round(copy):
    sources = ", ".join(f'{{name = "{name}", env = "{TOY_ENVS}:Letters"}}' for name in ("toy", "more"))
    fork = fork_of(copy, f"source=[{sources}]")
    rounds = note(fork, "cursor")["rounds"]
    assert rounds["more"] == rounds["toy"] >= 4 and note(fork, "positions").keys() == {"toy"}


def test_a_checkpoint_before_an_interrupted_step_keeps_that_steps_tasks(copy):
    with closing(RunStore(copy)) as run_store:
        run_store.steps.record(replace(run_store.steps.find(4), step=5))
        (copy.checkpoints.path(4) / TASK_STATE_FILE).unlink()
        save_task_state(run_store, copy.checkpoints.path(4))
    with closing(open_to_read(copy.checkpoints.path(4) / TASK_STATE_FILE)) as db:
        saved = {json.loads(task)["id"] for (task,) in db.execute("SELECT task FROM open_groups")}
    assert saved == set(tasks_of(RunFiles(copy.path), 4))


def test_a_checkpoint_without_its_place_gets_an_estimate(copy):
    checkpoint = copy.checkpoints.path(STEP)
    state = json.loads((checkpoint / "state.json").read_text())
    del state["files"][TASK_STATE_FILE]
    (checkpoint / TASK_STATE_FILE).unlink()
    write_json(checkpoint / "state.json", state)
    fork = fork_of(copy)
    assert note(fork, "positions") == {"toy": 4} and not table(fork, "SELECT * FROM open_groups")
    assert "estimated" in RunFiles(fork.path).events("forked")[0]


def test_a_fork_from_a_collapse_gets_the_checkpoint_to_roll_back_to(copy):
    collapse = {"kind": "collapse", "message": "It fell.", "healthy_step": 0, "alarms": ["reward_falling"]}
    append_lines(copy.events, [collapse | {"step": STEP, "time": 1.0}])
    assert fork_of(copy).checkpoints.steps() == [0, STEP]


def test_a_damaged_first_checkpoint_is_never_replaced_by_the_starting_model(copy):
    fork = fork_of(copy)
    (fork.checkpoints.path(STEP) / "model.safetensors").write_bytes(b"damaged")
    with pytest.raises(fw.RunError, match="No whole checkpoint is left"):
        fw.resume(fork.path)


@pytest.mark.parametrize(
    ("overrides", "step", "message"),
    [
        ([], 3, "has no checkpoint of step 3. It has: 0, 2, 4"),
        ([], 4, "has no step to take. Add run.steps="),
        (["model.tiny.layers=1"], STEP, r"can't change \[model\]"),
        (["algorithm.name=grpo"], STEP, "can't change whether the algorithm has a critic"),
        (["run.dir=elsewhere"], STEP, "Leave out run.dir"),
        (["trainer.lrr=1"], STEP, "lrr"),
        (["source.toy.tasks=missing.jsonl"], STEP, "missing.jsonl"),
    ],
)
def test_bad_settings_leave_no_folder(parent, tmp_path, overrides, step, message):
    with pytest.raises(fw.InputError, match=message):
        fw.fork(parent.path, tmp_path / "new", overrides, step=step)
    assert not any(tmp_path.iterdir())


def test_a_folder_that_is_in_use_is_refused(parent, copy):
    with pytest.raises(fw.InputError, match=r"NEW: .* is already in use"):
        fw.fork(parent.path, copy.path, step=STEP)
    with pytest.raises(fw.InputError, match="is inside the run that it forks"):
        fw.fork(copy.path, copy.path / "new", step=STEP)


@pytest.mark.long
def test_a_lora_fork_takes_its_parents_step(tmp_path):
    sections = {"schedule": {"mode": "sync"}, "engine": {"workers": 0}, "checkpoint": {"every": STEP}}
    fw.train(write_recipe(tmp_path, lora={"rank": 2}, trainer={"threads": 1, "dtype": "float32"}, **sections))
    fw.fork(tmp_path / "run", tmp_path / "new", step=STEP)
    runs = (RunFiles(tmp_path / name) for name in ("run", "new"))
    assert_takes_the_parents_steps(*runs, ["adapter_model", "optimizer"])


@pytest.mark.long
def test_an_async_lora_run_forks_and_its_fork_forks(tmp_path):
    recipe = write_recipe(
        tmp_path, lora={"rank": 2}, checkpoint={"every": 2}, eval=[{"max_tasks": 2, "every": 2}]
    )
    fw.train(recipe)
    fw.fork(tmp_path / "run", tmp_path / "first", ["run.steps=6"], step=2)
    shutil.rmtree(tmp_path / "run")
    fw.fork(tmp_path / "first", tmp_path / "second", ["run.steps=8", "rollout.temperature=0.8"], step=6)
    shutil.rmtree(tmp_path / "first")
    second = RunFiles(tmp_path / "second")
    assert [row["step"] for row in second.steps] == list(range(1, 9))
    assert "health/changed/source/toy" in second.steps[6]
    second.assert_counts_add_up()
    assert export_policy(second.path, tmp_path / "export", 8, merge=True).step == 8
