"""The running statistics of each task."""

import pytest

from freewheel.records import Episode, Task
from freewheel.store.database import Database
from freewheel.store.tasks import TaskRecords


def test_a_tasks_record_by_hand():
    database = Database(":memory:")
    records = TaskRecords(database)
    for step, rewards, first in [(1, [0, 0], 0), (2, [0, 1], 1), (3, [1, 1], 0)]:
        episodes = [
            Episode(Task({"id": "a"}), id, "s", step, reward=reward) for id, reward in enumerate(rewards)
        ]
        solved = {episode.id: episode.reward == 1 for episode in episodes}
        assert records.add(episodes, solved, step) == first
    (row,) = database.execute("SELECT episodes, passes, pass_rate, mixed, first_solved FROM tasks")
    assert tuple(row) == pytest.approx((6, 3, 0.35 * 0.3 + 0.7, 0.21, 2))
