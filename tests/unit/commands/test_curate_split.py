"""Which split `curate` puts a task in."""

import pytest

from freewheel.commands.curate import Selection
from freewheel.records import Task


def splits(val_share):
    selection = Selection(4, 1, 3, val_share, None)
    return [selection.split_of(Task({"id": number, "other": val_share})) for number in range(2000)]


def test_a_tasks_split_depends_on_its_id_alone():
    small = splits(0.1)
    large = splits(0.3)
    assert [small.count("val") / 2000, large.count("val") / 2000] == pytest.approx([0.1, 0.3], abs=0.03)
    assert ("val", "train") not in zip(small, large, strict=True)
