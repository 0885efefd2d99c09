"""Which source and which task `play` plays."""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any, TypeAlias

from freewheel.config.inheritance import name_entries
from freewheel.config.loading import recipe_from_table
from freewheel.config.overrides import Overrides
from freewheel.config.recipe import Recipe
from freewheel.config.sections.model import TINY
from freewheel.config.sections.rollout import PlaySettings
from freewheel.envs.env import Env
from freewheel.envs.loading import load_env
from freewheel.errors import InputError, suggest
from freewheel.records import Task
from freewheel.rollout.tasks import load_tasks

TaskChoice: TypeAlias = str | int | Mapping[str, Any]
"""A task's id, its position from 0, or the row itself."""
SHOWN_IDS = 5
CLASSES_MODULE = "_freewheel_played"


def recipe_around(env: type[Env], overrides: Overrides) -> Recipe:
    """A recipe whose one source is this class, which may be in a notebook or a test, where no path leads."""
    module = sys.modules.setdefault(CLASSES_MODULE, ModuleType(CLASSES_MODULE))
    setattr(module, env.__name__, env)
    table = {"model": {"name": TINY}, "source": [{"env": f"{CLASSES_MODULE}:{env.__name__}"}]}
    name_entries(table)
    return recipe_from_table(table, overrides, env.__name__)


def choose_settings(recipe: Recipe, source: str | None, evaluation: str | None) -> PlaySettings:
    if source is not None and evaluation is not None:
        raise InputError("Name a source or an evaluation, but not both.")
    if evaluation is not None:
        return _named("evaluation", evaluation, {settings.name: settings for settings in recipe.eval})
    sources = {settings.name: settings for settings in recipe.source}
    if source is None and len(sources) > 1:
        raise InputError(f"The recipe has several sources. Name one with --source: {', '.join(sources)}.")
    return recipe.source[0] if source is None else _named("source", source, sources)


async def choose_task(settings: PlaySettings, choice: TaskChoice) -> Task:
    if isinstance(choice, Task):
        return choice
    if isinstance(choice, Mapping):
        return Task(choice)
    try:
        tasks = await load_tasks(settings, load_env(settings), _tasks_needed(choice))
    except InputError as error:
        raise InputError(f"{settings.key}: {error}") from None
    if isinstance(choice, int):
        if not 0 <= choice < len(tasks):
            raise InputError(f"{settings.key} has {len(tasks)} tasks, numbered from 0, so none is {choice}.")
        return tasks[choice]
    for task in tasks:
        if task.id == choice:
            return task
    first_ids = ", ".join(task.id for task in tasks[:SHOWN_IDS])
    raise InputError(
        f"{settings.key} has no task with the id '{choice}'. Its first are {first_ids}. "
        "For a task of an evaluation, add --eval NAME. To choose by position, use --index."
    )


def _tasks_needed(choice: str | int) -> int | None:
    """So that the first task of a large file comes at once."""
    return choice + 1 if isinstance(choice, int) and choice >= 0 else None


def _named(kind: str, name: str, choices: Mapping[str, PlaySettings]) -> PlaySettings:
    if name not in choices:
        raise InputError(f"The recipe has no {kind} named '{name}'. {suggest(name, choices)}")
    return choices[name]
