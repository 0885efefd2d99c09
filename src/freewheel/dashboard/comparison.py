"""Two evaluations among the open folders, compared as `freewheel compare` does."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from freewheel.commands.compare.run import ChangedTask, Comparison, compare
from freewheel.commands.compare.sides import Side, evaluated_steps, side_label
from freewheel.dashboard.run_reader import RunReader
from freewheel.errors import InputError
from freewheel.rollout.breakdown import MAX_VALUES, value_of

LISTED_TASKS = 200
"""Of those won, and of those lost."""
REPORTED_TASKS = 4


@dataclass(frozen=True)
class _Choice:
    """A step of one folder that can be a side."""

    key: str
    label: str
    run: int
    step: int


def compare_sides(
    runs: Sequence[RunReader], evaluation: str, a: str, b: str, by: str, value: str | None
) -> dict[str, Any]:
    """What is empty gets a default. With a `value`, only the tasks that have it in column `by` are listed.

    If the two can't be compared, the answer still has the choices, so that the page can offer others.
    """
    choices = _choices(runs)
    if not choices:
        return {"evaluations": [], "choices": []}
    if evaluation not in choices:
        evaluation = max(choices, key=lambda name: len(choices[name]))
    by_key = {choice.key: choice for choice in choices[evaluation]}
    default_a, default_b = _default_sides(choices[evaluation])
    answer: dict[str, Any] = {
        "evaluations": list(choices),
        "evaluation": evaluation,
        "choices": [asdict(choice) for choice in by_key.values()],
        "a": a or default_a.key,
        "b": b or default_b.key,
    }
    try:
        side_a = _side(runs, evaluation, by_key.get(answer["a"]))
        side_b = _side(runs, evaluation, by_key.get(answer["b"]))
        answer["columns"] = list(_dividing_columns(side_a))
        comparison = compare(side_a, side_b, [by] if by else None)
    except InputError as error:
        return answer | {"error": str(error)}
    return answer | {"comparison": _as_listed(comparison, by, value)}


def episodes_to_report(answer: dict[str, Any], run: int) -> Iterator[int]:
    """The ids in one run of the episodes that a saved report shows side by side."""
    if "comparison" not in answer:
        return
    runs = {choice["key"]: choice["run"] for choice in answer["choices"]}
    for outcome in ("won", "lost"):
        for task in answer["comparison"][outcome][:REPORTED_TASKS]:
            yield from (task[f"{side}_episode"] for side in ("a", "b") if runs[answer[side]] == run)


def _choices(runs: Sequence[RunReader]) -> dict[str, list[_Choice]]:
    choices: dict[str, list[_Choice]] = {}
    for index, run in enumerate(runs):
        with suppress(InputError):  # the run's faults say what is wrong with its database
            for name, steps in evaluated_steps(run).items():
                found = [_Choice(f"{run.id}@{step}", side_label(run, step), index, step) for step in steps]
                choices.setdefault(name, []).extend(found)
    return choices


def _default_sides(choices: Sequence[_Choice]) -> tuple[_Choice, _Choice]:
    """The last steps of the first two folders, or the first and last steps of the only one."""
    latest = list({choice.run: choice for choice in choices}.values())
    return (latest[0], latest[1]) if len(latest) > 1 else (choices[0], choices[-1])


def _side(runs: Sequence[RunReader], evaluation: str, choice: _Choice | None) -> Side:
    if choice is None:
        raise InputError(f"That step has no episodes of {evaluation}. Choose another.")
    return Side(runs[choice.run], evaluation, choice.step)


def _dividing_columns(side: Side) -> Iterator[str]:
    """Those with a few values that tasks share."""
    tasks = [samples.task for samples in side.tasks.values()]
    most = min(MAX_VALUES, len(tasks) - 1)
    for column in dict.fromkeys(column for task in tasks for column in task):
        values = set()
        for task in tasks:
            values.add(value_of(task, column))
            if len(values) > most:
                break
        if 1 < len(values) <= most:
            yield column


def _as_listed(comparison: Comparison, by: str, value: str | None) -> dict[str, Any]:
    def listed(tasks: list[ChangedTask]) -> list[ChangedTask]:
        return [task for task in tasks if not by or value in (None, task.by[by])][:LISTED_TASKS]

    return asdict(replace(comparison, won=listed(comparison.won), lost=listed(comparison.lost)))
