"""Choosing tasks: `curate` before a run, and the curriculum during one."""

import json
import random
from collections import Counter

import pytest
from test_resume import Life, episodes_of

from freewheel.commands.curate import Selection, curate
from freewheel.config.loading import load_recipe
from freewheel.config.sections.schedule import ScheduleSettings
from freewheel.errors import InputError
from freewheel.records import Episode, Task
from freewheel.schedule.scheduler import RunShape
from freewheel.store.database import Database
from freewheel.store.tasks import TaskRecords

from support.runs import freewheel, in_background, write_recipe
from support.waiting import eventually


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_sweep_that_is_killed_goes_on_and_keeps_the_mixed_tasks(tmp_path):
    out, gate = tmp_path / "out", tmp_path / "gate"
    recipe = write_recipe(tmp_path, "Rigged", {"options": {"gate": str(gate)}}, evaluator={"threads": 1})
    with in_background(recipe, out, command="curate") as process:
        eventually(
            lambda: (out / "sweep.jsonl").exists() and (out / "sweep.jsonl").read_text().count("\n") == 100
        )
        process.kill()
    with (out / "sweep.jsonl").open("a") as file:
        file.write('{"task_id": "10')
    gate.touch()
    done = freewheel("curate", recipe, out, "--val-share", 0.25)
    assert (
        "100 tasks are done" in done.stderr
        and "1 got no score" in done.stdout
        and "the grader is down" in done.stdout
    )
    assert sorted(int(row["task_id"]) for row in rows(out / "sweep.jsonl")) == list(range(199))
    train, val = ({row["id"] for row in rows(out / f"{split}.jsonl")} for split in ("train", "val"))
    assert train | val == {number for number in range(199) if number % 5 in (1, 2, 3)}
    assert not train & val and 15 < len(val) < 45
    with pytest.raises(InputError, match="another temperature"):
        curate(load_recipe(recipe, ["rollout.temperature=0.5"]), out, None, Selection(4, 1, 3, 0.1, None))


def test_a_tasks_side_depends_on_its_id_alone():
    sides = [
        [Selection(4, 1, 3, share, None).split_of(Task({"id": each, "other": share})) for each in range(2000)]
        for share in (0.1, 0.3)
    ]
    assert [Counter(each)["val"] / 2000 for each in sides] == pytest.approx([0.1, 0.3], abs=0.03)
    assert ("val", "train") not in zip(*sides, strict=True)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--min", 3, "--max", 2], "--min must be"),
        (["--source", "tay"], "Did you mean 'toy'"),
        ([], "already in use"),
    ],
)
def test_curate_refuses_bad_input_at_once(tmp_path, flags, problem):
    assert problem in freewheel("curate", write_recipe(tmp_path), tmp_path, *flags, status=2).stderr


def test_a_tasks_record_by_hand():
    records = TaskRecords(database := Database(":memory:"))
    for step, rewards, first in [(1, [0, 0], 0), (2, [0, 1], 1), (3, [1, 1], 0)]:
        episodes = [Episode(Task({"id": "a"}), id, "s", step, reward=each) for id, each in enumerate(rewards)]
        assert records.add(episodes, {each.id: each.reward == 1 for each in episodes}, step) == first
    (row,) = database.execute("SELECT episodes, passes, pass_rate, mixed, first_solved FROM tasks")
    assert tuple(row) == pytest.approx((6, 3, 0.35 * 0.3 + 0.7, 0.21, 2))


class Sorted(Life):
    """A third of the tasks are always passed, a third never, and a third half the time."""

    async def play(self, episode, router, on_restart):
        await super().play(episode, router, on_restart)
        episode.reward = [0.0, 1.0, float(episode.id % 2)][episode.task["id"] % 3]


@pytest.mark.parametrize(("revisit", "share"), [(1.0, 1 / 3), (0.1, 1 / 1.2)])
def test_the_curriculum_favours_mixed_tasks_and_revisits_the_rest_across_resumes(revisit, share):
    database, chance = Database(":memory:"), random.Random(0)
    for seconds in (100, 10_000):
        life = Sorted(
            database,
            ScheduleSettings(stragglers="wait"),
            RunShape(300, 4, 2, False),
            chance,
            tasks=30,
            revisit=revisit,
        )
        database = life.live(seconds, crashes=True)
    later = Counter(
        int(each["task_id"]) for each in episodes_of(database) if (each["trained_step"] or 0) > 20
    )
    assert sum(count for task, count in later.items() if task % 3 == 2) / later.total() == pytest.approx(
        share, abs=0.04
    )
    assert len(later) == 30
