"""The columns of `eval.by`, which divide an evaluation's tasks."""

import json
from collections.abc import Sequence

from freewheel.errors import InputError, suggest
from freewheel.records import Task

MAX_VALUES = 100
MISSING = "(none)"


def value_of(task: Task, column: str) -> str:
    """A task's value in `column`, as written in a metric's name, whose parts are divided by slashes."""
    value = task.get(column)
    if value is None or value == "":
        return MISSING
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    return text.replace("%", "%25").replace("/", "%2F")


def check_columns(columns: Sequence[str], tasks: Sequence[Task]) -> None:
    for column in columns:
        if not any(column in task for task in tasks):
            raise InputError(
                f"`by` names the column '{column}', which no task has. {suggest(column, tasks[0])}"
            )
        count = len({value_of(task, column) for task in tasks})
        if count > MAX_VALUES:
            raise InputError(
                f"`by` names the column '{column}', which has {count:,} different values. "
                f"Each gets its own metrics, so use a column with at most {MAX_VALUES}."
            )
