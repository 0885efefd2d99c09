"""Refuses a `checkpoint.best` that misspells a name which only the environment or the tasks can tell."""

import ast
import difflib
from collections.abc import Iterator, Sequence

from freewheel.config.metric_names import PARTS
from freewheel.config.recipe import Recipe
from freewheel.config.sections.rollout import EvalSettings, PlaySettings
from freewheel.errors import InputError, suggest
from freewheel.records import Task
from freewheel.rollout.breakdown import value_of
from freewheel.rollout.task_source import TaskSource

NEAR = 0.75
"""How alike two names must be, by difflib's ratio, for one to count as a misspelling of the other."""


def check_named_metric(recipe: Recipe, task_sources: Sequence[TaskSource[PlaySettings]]) -> None:
    _check_part(recipe, task_sources)
    for task_source in task_sources:
        if isinstance(task_source.settings, EvalSettings):
            _check_column_value(recipe.best_metric, task_source.settings, task_source.tasks)


def _check_column_value(metric: str, settings: EvalSettings, tasks: Sequence[Task]) -> None:
    for column in settings.by:
        prefix = f"eval/{settings.name}/by/{column}/"
        if not metric.startswith(prefix):
            continue
        value = metric.removeprefix(prefix).rpartition("/")[0]
        values = {value_of(task, column) for task in tasks}
        if value not in values:
            raise InputError(f"checkpoint.best: no task's {column} is '{value}'. {suggest(value, values)}")


def _check_part(recipe: Recipe, task_sources: Sequence[TaskSource[PlaySettings]]) -> None:
    """Code may make a part's name up as it runs, so only a name that is nearly one in the code is refused."""
    scope, _, part = recipe.best_metric.partition(f"/{PARTS}")
    if not part:
        return
    known = {"reward", "judge"}
    for task_source in task_sources:
        is_trained = not isinstance(task_source.settings, EvalSettings)
        if task_source.settings.key.replace(".", "/", 1) == scope or (scope == "train" and is_trained):
            known |= {name for source in task_source.host.sources.values() for name in _names_in(source)}
            known |= task_source.settings.reward.weights.keys()
    near = difflib.get_close_matches(part, known, cutoff=NEAR)
    if near and part not in known:
        raise InputError(f"checkpoint.best: no part of the reward is named '{part}'. {suggest(part, near)}")


def _names_in(source: bytes) -> Iterator[str]:
    """The strings and keyword arguments in Python code, any of which may name a part of the reward."""
    nodes: list[ast.AST] = [ast.parse(source)]
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg
        is_pattern = isinstance(node, ast.JoinedStr) or (
            isinstance(node, ast.BinOp) and isinstance(node.left, ast.Constant)
        )
        if not is_pattern:  # its text is only the beginning of a name
            nodes += ast.iter_child_nodes(node)
