"""One run whose tasks have their own tools and whose evaluation is broken down, as each reader shows it."""

import json

import pytest

from freewheel.cli.scores import format_scores
from freewheel.errors import InputError
from freewheel.monitoring.eval_scores import score
from freewheel.records import Episode, Task
from freewheel.rollout.breakdown import check_columns

from support.browsing import chromium, dashboard
from support.chats import eval_settings
from support.paths import SUPPORT
from support.runs import RunFiles, freewheel, write_recipe

ENVS = SUPPORT / "task_tools.py"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doors")
    recipe = write_recipe(
        folder,
        source={"env": f"{ENVS}:CountsDoors", "tool_schemas": False},
        run={"steps": 2},
        rollout={"group_size": 2},
        trainer={"batch_size": 16},
        check={"enabled": False},
        tools={"workers": 0},
        engine={"workers": 0},
        schedule={"mode": "sync"},
        eval=[{"by": ["wing"]}],
    )
    freewheel("train", recipe)
    return RunFiles(folder / "run")


def test_scores_by_column_are_metrics_of_the_run(run):
    assert len(run.evaluations) == 2
    for row in run.evaluations:
        assert row["eval/val/reward"] == 2.5
        assert (row["eval/val/by/wing/east/reward"], row["eval/val/by/wing/east/episodes"]) == (3, 3)
        assert row["eval/val/by/wing/a%2Fb/reward"] == 2


def test_stored_episodes_keep_their_tools_for_reading_and_rescoring(run):
    episode = run.episodes()[0]
    door = episode["task"]["door"]
    assert [tool["schema"]["function"]["name"] for tool in episode["added_tools"]] == [door, f"{door}_back"]
    assert f"{door}, {door}_back" in freewheel("episodes", run.path, "--id", episode["id"]).stdout
    rescored = json.loads(freewheel("rescore", run.path, "--json").stdout)
    assert rescored["episodes"] >= 32 and rescored["changes"] == []


def test_the_dashboard_shows_the_tools_and_the_breakdown(run):
    episode = run.episodes()[0]
    with dashboard(run.path) as server, chromium() as tab:
        tab.open(server.address, f"episodes?episode={episode['id']}")
        assert tab.find(".added summary").first.inner_text() == episode["task"]["door"]
        assert "Opens a door.</script><img" in tab.click(".added summary")
        assert "Other added tools" in tab.open(server.address, "tools")
        assert "val\twing\ta/b\t3\t2\t2" in tab.open(server.address, "rewards")
        tab.page.goto("about:blank")
        assert tab.problems == []


def test_each_value_of_each_column_has_a_line():
    rows = [({"level": 1, "kind": "a/b"}, 1.0), ({"level": 1}, 0.0), ({"level": 2, "kind": "a/b"}, 1.0)]
    episodes = [
        Episode(Task(row), group=group, reward=reward, ending="answered")
        for group, (row, reward) in enumerate(rows)
    ]
    lines = format_scores({"val": score(episodes, eval_settings(by=["level", "kind"])).metrics}).splitlines()
    assert [line.split()[:3] for line in lines[1:]] == [
        ["level", "1", "0.500"],
        ["level", "2", "1.000"],
        ["kind", "(none)", "0.000"],
        ["kind", "a/b", "1.000"],
    ]


@pytest.mark.parametrize(("column", "words"), [("levl", "no task has.*level"), ("level", "101 different")])
def test_a_column_that_cannot_divide_the_tasks_is_refused(column, words):
    with pytest.raises(InputError, match=words):
        check_columns([column], [Task({"level": level}) for level in range(101)])
