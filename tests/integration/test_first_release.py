"""What the first release stored still opens. Its own source, from git's history, writes the folders."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import tomllib

import pytest
import tomli_w

import freewheel as fw
from freewheel.commands.export.run import export_policy
from freewheel.config.loading import load_recipe
from freewheel.dashboard.report import save_report
from freewheel.dashboard.routes import run_query
from freewheel.dashboard.run_reader import watch
from freewheel.rollout.task_source import TaskSources

from support.models import plain_model
from support.paths import ROOT
from support.runs import TOY_ENVS, RunFiles, after_more_steps, freewheel, in_background, write_recipe
from support.waiting import eventually

RELEASE = "65d1a06"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The options with which a command runs that release."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return {"env": os.environ | {"PYTHONPATH": str(folder / "src"), "OMP_WAIT_POLICY": "PASSIVE"}}


def write_project(folder, **sections):
    folder.mkdir(exist_ok=True)
    shutil.copy(TOY_ENVS, folder / "own.py")
    options = {"currency": "$USD", "api_key": "0ld-k3y-0f-m1ne"}
    source = {"env": "own.py:Letters", "options": options}
    return write_recipe(folder, source=source, check={"enabled": False}, tools={"workers": 0}, **sections)


def assert_it_shows(run, steps, report):
    runs = watch([run.path])
    about = run_query(runs, "run", {})
    assert (about["step"], about["faults"]) == (steps, [])
    first = run_query(runs, "episodes", {"state": "trained", "order": "oldest"})["episodes"][0]
    assert run_query(runs, "tokens", {"id": first["id"]})["traces"][0]["pieces"]
    save_report(runs, report)
    assert "k3y-0f-m1ne" not in report.read_text()


@pytest.mark.parametrize(
    ("is_moved", "rollout_workers"), [(True, 0), pytest.param(False, 2, marks=pytest.mark.long)]
)
def test_a_run_opens_exports_and_resumes(released, tmp_path, is_moved, rollout_workers):
    project = tmp_path / "project"
    recipe = write_project(
        project, run={"steps": 10_000}, eval=[{"max_tasks": 2}], checkpoint={"every": 2, "keep": 99}
    )
    with in_background(recipe, **released) as process:
        running = RunFiles(project / "run")
        after_more_steps(running, process, 3)
        eventually(lambda: 2 in running.checkpoints.steps())  # it is written in the background
        process.send_signal(signal.SIGKILL)
    if is_moved:
        project = shutil.move(project, tmp_path / "elsewhere" / "moved")
    run = RunFiles(project / "run")
    assert "$NAME" not in (run.path / "recipe.toml").read_text()  # so it was that release that ran
    steps = len(run.steps)
    waiting = {episode["id"] for episode in run.episodes(state="waiting")}
    assert_it_shows(run, steps, tmp_path / "before.html")
    export_policy(run.path, tmp_path / "model", 2)
    assert plain_model(tmp_path / "model").config.model_type == "qwen3"

    fw.resume(run.path, {"run.steps": steps + 4, "rollout.workers": rollout_workers})
    assert (run.path / "episodes").exists() == bool(rollout_workers)
    run.assert_each_step_was_done_once()
    assert_it_shows(run, steps + 4, tmp_path / "after.html")
    assert not any("health/conditions_changed" in row for row in run.steps)
    assert not waiting or waiting & {episode["id"] for episode in run.episodes(state="trained")}
    (source,) = tomllib.loads((run.path / "recipe.toml").read_text())["source"]
    assert (source["env"], source["options"]["currency"]) == (f"{project}/own.py:Letters", "$$USD")
    assert (run.path / "recipe.toml").stat().st_mode & 0o777 == 0o600


@pytest.fixture(scope="module")
def vault_run(released, tmp_path_factory):
    """Three steps of PPO by that release, with checkpoints of steps 0, 2 and 3."""
    folder = tmp_path_factory.mktemp("vault")
    recipe = write_recipe(
        folder,
        source={"env": "vault", "tool_schemas": False},
        run={"steps": 3},
        rollout={"max_episode_tokens": 2048},
        # A random model earns nothing here, and the bonus gives it a gradient all the same.
        algorithm={"name": "ppo", "entropy_bonus": 0.1},
        trainer={"threads": 1},
        eval=[{"max_tasks": 2}],
        checkpoint={"every": 2},
        check={"enabled": False},
        tools={"workers": 0},
    )
    freewheel("train", recipe, **released)
    run = RunFiles(folder / "run")
    assert "$NAME" not in (run.path / "recipe.toml").read_text()  # so it was that release that ran
    assert run.checkpoints.steps() == [0, 2, 3]
    return run


@pytest.mark.parametrize("start", [0, 2], ids=["from the first weights", "from a stored optimiser state"])
def test_a_run_of_a_built_in_environment_resumes_to_the_same_weights(vault_run, tmp_path, start):
    run = RunFiles(shutil.copytree(vault_run.path, tmp_path / "run"))
    for step in run.checkpoints.steps():
        if step > start:
            shutil.rmtree(run.checkpoints.path(step))

    fw.resume(run.path, {"run.steps": 5, "checkpoint.every": 1, "checkpoint.keep": 9})
    run.assert_each_step_was_done_once()
    assert run.events("replayed") == [f"The trainer has redone steps {start + 1} to 3 from the log."]
    before = vault_run.weights(start)
    expected = vault_run.weights(3)
    replayed = run.weights(3)
    assert replayed.keys() == expected.keys()
    for name, weight in expected.items():
        # That release sums shared prefixes in another order, so the last bits may differ.
        assert (replayed[name] - weight).norm() < 1e-3 * (weight - before[name]).norm(), name
    # That release has the environment in other files and other words, which is no change of the reward.
    assert not any("health/conditions_changed" in row for row in [*run.steps, *run.evaluations])
    assert len({episode["reward_version"] for episode in run.episodes(state="trained")}) == 1


@pytest.mark.long
def test_a_fork_goes_on_in_the_tasks_and_its_scores_still_compare(vault_run, tmp_path):
    fw.fork(vault_run.path, tmp_path / "fork", {"run.steps": 4}, step=2)
    fork = RunFiles(tmp_path / "fork")
    assert [row["step"] for row in fork.steps] == [1, 2, 3, 4]
    assert "estimated" in fork.events("forked")[0]
    assert not any("health/conditions_changed" in row for row in [*fork.steps, *fork.evaluations])
    first_tasks = {episode["task_id"] for episode in vault_run.episodes(step=1)}
    assert first_tasks and not first_tasks & {episode["task_id"] for episode in fork.episodes(step=3)}


def stored_files(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}  # not its lock


@pytest.mark.long
def test_that_release_refuses_a_run_that_this_one_has_resumed(released, vault_run, tmp_path):
    run = RunFiles(shutil.copytree(vault_run.path, tmp_path / "run"))
    fw.resume(run.path, {"run.steps": 4})
    before = stored_files(run.path)
    for command, *options in (("episodes", "--jsonl"), ("export", tmp_path / "model")):
        assert "has format 2" in freewheel(command, run.path, *options, status=2, **released).stderr, command
    freewheel("resume", run.path, "run.steps=5", status=2, **released)  # at the recipe, which it reads first
    assert before.items() <= stored_files(run.path).items()  # its SQLite leaves a log and its index behind


def test_reading_a_run_leaves_it_in_that_releases_format(released, vault_run):
    rows = freewheel("episodes", vault_run.path, "--jsonl").stdout.splitlines()
    old_rows = freewheel("episodes", vault_run.path, "--jsonl", **released).stdout.splitlines()
    assert len(rows) > 0
    for row, old_row in zip(map(json.loads, rows), map(json.loads, old_rows), strict=True):
        assert row == old_row | {"redacted": False}


REWARD_VERSIONS = """
import asyncio, sys
from freewheel.recipe.loading import load_recipe
from freewheel.rollout.stage import Stages

for source in load_recipe(sys.argv[1]).source:
    print(asyncio.run(Stages().load(source, with_tasks=False)).reward_version)
"""


def test_only_the_built_ins_that_score_differently_now_have_lost_their_reward_versions(released, tmp_path):
    (tmp_path / "own.py").write_text("async def run(task, endpoint):\n    return 1.0\n")
    (tmp_path / "tasks.jsonl").write_text('{"question": "Why?"}\n')
    sources = {
        "vault": {"env": "vault"},
        "calculator": {"env": "calculator"},
        "gym": {"env": "reasoning-gym:leg_counting"},
        "agent": {"agent": "own.py:run", "tasks": "tasks.jsonl"},
        "search": {"env": "search"},  # its grader has changed
    }
    recipe = tmp_path / "recipe.toml"
    entries = [{"name": name} | source for name, source in sources.items()]
    recipe.write_text(tomli_w.dumps({"model": {"name": "tiny"}, "source": entries}))
    stored = subprocess.check_output([sys.executable, "-c", REWARD_VERSIONS, recipe], text=True, **released)
    recognised = []
    for source, version in zip(load_recipe(recipe).source, stored.split(), strict=True):
        if asyncio.run(TaskSources().load(source, with_tasks=False)).version_at({}) == version:
            recognised.append(source.name)
    assert recognised == ["vault", "calculator", "gym", "agent"]


@pytest.mark.long
def test_lora_on_a_local_model_goes_on_in_a_project_that_has_moved(released, tmp_path, model):
    project = tmp_path / "project"
    shutil.copytree(model, project / "model")
    freewheel("train", write_project(project, model={"name": "./model"}, lora={"rank": 2}), **released)
    freewheel(
        "resume", project / "run", "run.steps=5", "source.0.options.api_key=n3w-k3y-0f-m1ne", **released
    )
    moved = shutil.move(project, tmp_path / "moved")
    run = RunFiles(moved / "run")
    assert_it_shows(run, 5, tmp_path / "report.html")
    freewheel("export", run.path, tmp_path / "merged", "--merge")
    freewheel("resume", run.path, "run.steps=6")
    (moved / "run/trackers").mkdir()
    (moved / "run/trackers/wandb.json").write_text('{"id": "of-the-original"}')
    again = shutil.copytree(moved, tmp_path / "again", copy_function=shutil.copy)
    shutil.rmtree(moved / "model")
    (moved / "own.py").write_text("raise SystemExit")
    freewheel("resume", again / "run", "run.steps=7")
    assert not (again / "run/trackers/wandb.json").exists()
    run = RunFiles(again / "run")
    run.assert_each_step_was_done_once()
    assert not run.events("inputs_changed")
    assert (run.path / "events.jsonl").stat().st_mode & 0o777 == 0o600  # that release logged both keys


@pytest.mark.long
def test_a_sweep_goes_on_in_a_project_that_has_moved(released, tmp_path, model):
    project = tmp_path / "project"
    shutil.copytree(model, project / "model")
    recipe = write_project(project, model={"name": "./model"})
    freewheel("curate", recipe, project / "sweep", "--min", 0, **released)
    moved = shutil.move(project, tmp_path / "moved")
    results = moved / "sweep" / "sweep.jsonl"
    done = results.read_text().splitlines()[:10]
    # Rewards of 0 and 1 say what was solved, which is all that the release's sweeps can.
    done = [json.dumps(json.loads(line) | {"rewards": [0, 1, 0, 1]}) for line in done]
    results.write_text("".join(f"{line}\n" for line in done))
    upgrades = ("source.0.reward.solved_at=0.5", "source.0.options.currency=$$USD")
    arguments = ("curate", moved / "recipe.toml", moved / "sweep", *upgrades)
    assert "10 tasks are done" in freewheel(*arguments).stderr
    lines = results.read_text().splitlines()
    assert (lines[:10], len(lines)) == (done, 16)
    with (moved / "own.py").open("a") as file:
        file.write("Letters.reward = lambda self, episode: 1\n")
    assert "another reward" in freewheel(*arguments, status=2).stderr


def test_a_sweep_of_a_built_in_environment_goes_on_though_its_source_files_have_changed(released, tmp_path):
    tasks = [
        {"id": number, "question": f"What is {number} + 1?", "answer": number + 1} for number in range(6)
    ]
    (tmp_path / "tasks.jsonl").write_text("".join(f"{json.dumps(task)}\n" for task in tasks))
    recipe = write_recipe(
        tmp_path,
        source={"env": "calculator", "tasks": "tasks.jsonl"},
        rollout={"max_episode_tokens": 2048},
        tools={"workers": 0},
    )
    sweep = tmp_path / "sweep"
    arguments = ("curate", recipe, sweep, "--min", 0)
    freewheel(*arguments, **released)
    old_header = json.loads((sweep / "sweep.json").read_text())
    done = (sweep / "sweep.jsonl").read_text().splitlines()[:3]
    (sweep / "sweep.jsonl").write_text("".join(f"{line}\n" for line in done))

    assert "3 tasks are done" in freewheel(*arguments).stderr
    lines = (sweep / "sweep.jsonl").read_text().splitlines()
    assert lines[:3] == done
    assert sorted(json.loads(line)["task_id"] for line in lines) == list("012345")
    assert json.loads((sweep / "sweep.json").read_text())["reward"] != old_header["reward"]


@pytest.mark.long
def test_a_lora_checkpoint_is_scored_and_compared_as_its_run_scored_it(released, tmp_path):
    sections = {"run": {"steps": 3}, "lora": {"rank": 4}, "trainer": {"lr": 0.05}, "eval": [{"max_tasks": 6}]}
    freewheel("train", write_project(tmp_path, **sections), **released)
    freewheel("eval", "run", "--step", 3, "--out", "out", cwd=tmp_path)
    compared = json.loads(freewheel("compare", "run@3", "out", "--json", cwd=tmp_path).stdout)["val"]
    assert (compared["overall"]["tasks"], compared["notes"]) == (6, [])

    def replies(folder, step):
        rows = RunFiles(tmp_path / folder).episodes(evaluation="val", step=step)
        return [row["traces"][0]["tokens"] for row in rows]

    assert replies("out", 3) == replies("run", 3) != replies("run", 0)
