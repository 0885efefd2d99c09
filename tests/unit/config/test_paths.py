"""A run belongs to its project, wherever that is."""

import asyncio
import json
import shutil
from contextlib import closing

import pytest

import freewheel as fw
from freewheel.config.loading import load_recipe
from freewheel.config.resuming import load_resumed
from freewheel.model.folder import base_of, content_hash
from freewheel.rollout.task_source import TaskSources
from freewheel.store.database import Database
from freewheel.store.ledger import Ledger

from support.projects import write_project


@pytest.fixture
def project(tmp_path):
    return write_project(tmp_path)


def paths(run, overrides=()):
    recipe = load_resumed(run / "recipe.toml", overrides)
    own, command = recipe.source
    assert recipe.run.dir == str(run)
    return [
        recipe.model.name,
        recipe.algorithm.advantage,
        own.env,
        own.tasks,
        command.agent[1],
        command.tasks,
    ]


def paths_in(folder, shared):
    names = ["model", "plugin.py:advantage", "code/shop.py:Shop", "train.jsonl", "agent.sh"]
    return [*(f"{folder}/{name}" for name in names), str(shared / "shared.jsonl")]


@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
@pytest.mark.parametrize("destination", ["home/shop2", "far/down/there/shop"])
def test_a_run_uses_the_files_that_came_with_it_and_the_others_where_they_are(
    project, tmp_path, transfer, destination
):
    transfer(project, tmp_path / destination)
    assert paths(tmp_path / destination / "runs/one") == paths_in(tmp_path / destination, project.parent)


def test_a_run_that_moves_alone_keeps_its_project(project, tmp_path):
    shutil.move(project / "runs/one", tmp_path / "archive/one")
    assert paths(tmp_path / "archive/one") == paths_in(project, project.parent)


def test_a_run_finds_a_project_that_has_moved_and_been_tidied(project, tmp_path):
    moved = tmp_path / "home/other"
    shutil.move(project, moved)
    shutil.move(moved / "runs/one", moved / "old/runs/one")
    assert paths(moved / "old/runs/one") == paths_in(moved, project.parent)


def test_a_resume_can_be_told_where_a_model_has_gone_but_not_given_another(project, tmp_path):
    shutil.copytree(project / "model", tmp_path / "elsewhere")
    override = [f"model.name={tmp_path / 'elsewhere'}"]
    with pytest.raises(fw.InputError, match=r"can't change \[model\]"):
        paths(project / "runs/one", override)
    shutil.rmtree(project / "model")
    assert paths(project / "runs/one", override)[0] == str(tmp_path / "elsewhere")


def test_adapters_find_their_model_and_it_counts_as_the_same(project, tmp_path):
    checkpoint = "runs/one/checkpoints/step_1"
    (project / checkpoint).mkdir(parents=True)
    naming = {"base_model_name_or_path": str(project / "model")}
    (project / checkpoint / "adapter_config.json").write_text(json.dumps(naming))
    before = content_hash(project / "model")
    adapted = content_hash(project / checkpoint)
    moved = shutil.move(project, tmp_path / "moved")
    assert base_of(moved / checkpoint) == moved / "model" and content_hash(moved / "model") == before
    assert content_hash(moved / checkpoint) == adapted
    (moved / "model/config.json").write_text("[]")
    assert content_hash(moved / "model") != before and content_hash(moved / checkpoint) != adapted


def test_a_copy_has_the_same_reward_version_until_it_is_edited(project):
    def version(folder):
        return asyncio.run(TaskSources().load(load_recipe(folder).source[1])).reward_version

    copy = shutil.copytree(project, project.with_name("copy"))
    assert version(copy) == version(project)
    (copy / "agent.sh").write_text("echo 1")
    assert version(copy) != version(project)


def test_runs_that_start_in_one_second_get_a_folder_each():
    assert len({load_recipe("vault-ppo").run.dir for _ in range(5)}) == 5


def test_tasks_that_share_an_id_are_named_and_kept_apart(project, caplog):
    rows = [{"id": number % 5, "question": number} for number in range(40)]
    rows += [{"id": "twice"}] * 2
    (project.parent / "shared.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tasks = asyncio.run(TaskSources().load(load_recipe(project).source[1])).tasks
    assert "source.command: 40 tasks share 5 ids ('0', '1', '2', '3', '4')" in caplog.text
    assert [*map(dict, tasks)] == rows and len({task.id for task in tasks}) == 41 and tasks[-1].id == "twice"
    with closing(Database(project / "test.db")) as database:
        Ledger(database).open_group(0, "command", tasks[7])
        assert [group.task.id for group in Ledger(database).reopen(0)] == [tasks[7].id]
