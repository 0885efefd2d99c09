"""An absolute path in a source's options or commands follows a project only if it points into it."""

import shutil

import pytest

from freewheel.config.loading import load_recipe
from freewheel.config.stored import dump_recipe, moved_paths, written_table

from support.projects import write_project


@pytest.fixture
def project(tmp_path):
    folder = write_project(tmp_path)
    (folder / "data").mkdir()
    (folder / "data/prices.csv").touch()
    return folder


def store(project, overrides):
    (project / "runs/one/recipe.toml").write_text(dump_recipe(load_recipe(project, overrides)))


def options_in(project):
    return load_recipe(project / "runs/one").source[0].options


@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
@pytest.mark.parametrize("destination", ["home/shop2", "far/down/there/shop"])
def test_paths_into_the_project_follow_it(project, tmp_path, transfer, destination):
    def settings(folder):
        options = {
            "prices": f"{folder}/data/prices.csv",
            "nested": {"folders": [f"{folder}/data/", 3]},
            "root": str(folder),
            "pattern": f"{folder}/data/*.csv",
            "not_yet_written": f"{folder}/out/log.txt",
        }
        return options, ["sh", f"{folder}/agent.sh", f"{folder}/data", f"--prices={folder}/data/prices.csv"]

    options, command = settings(project)
    store(project, {"source.own.options": options, "source.command.agent": command})
    transfer(project, tmp_path / destination)
    own, other = load_recipe(tmp_path / destination / "runs/one").source
    assert (own.options, other.agent) == settings(tmp_path / destination)
    assert options["prices"] in moved_paths(tmp_path / destination / "runs/one")


def test_other_text_stays_as_it_is(project, tmp_path):
    options = {
        "in_a_container": "/data",
        "route": "/api/v1",
        "above_the_project": str(tmp_path / "home"),
        "shared": str(tmp_path / "home/shared.jsonl"),
        "left_behind": str(project / "data/prices.csv"),
        "relative": "data",
    }
    store(project, {"source.own.options": options})
    copy = shutil.copytree(project, tmp_path / "far/away/shop")
    (copy / "data/prices.csv").unlink()
    assert options_in(copy) == options


def test_a_run_that_moves_alone_keeps_its_options(project, tmp_path):
    options = {"root": str(project), "prices": f"{project}/data/prices.csv", "log": f"{project}/out/log.txt"}
    store(project, {"source.own.options": options})
    shutil.move(project / "runs/one", tmp_path / "archive/runs/one")
    assert options_in(tmp_path / "archive") == options


def test_a_path_from_a_variable_is_left_to_the_variable(project, monkeypatch):
    monkeypatch.setenv("PRICES", str(project / "data/prices.csv"))
    store(project, {"source.own.options.prices": "$PRICES"})
    recipe = load_recipe(shutil.copytree(project, project.with_name("copy")) / "runs/one")
    assert recipe.source[0].options == {"prices": str(project / "data/prices.csv")}
    assert written_table(recipe)["source"][0]["options"] == {"prices": "$PRICES"}
