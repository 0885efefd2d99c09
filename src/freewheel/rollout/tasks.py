"""Where tasks come from, and the order in which they are handed out."""

import inspect
import itertools
import json
import logging
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from freewheel.config.sections.rollout import PlaySettings
from freewheel.datafiles.columns import with_columns
from freewheel.datafiles.json_rows import check_nesting
from freewheel.datafiles.rows import read_rows
from freewheel.envs.env import Env
from freewheel.envs.loading import describe_fault, overrides
from freewheel.errors import InputError
from freewheel.records import Task
from freewheel.terminal import printable

MAX_TASKS = 5_000_000
NAMED_IDS = 5


async def load_tasks(settings: PlaySettings, env: type[Env], limit: int | None = None) -> list[Task]:
    """The rows of the task file, or those that the environment generates; the first `limit` of them."""
    return _keep_apart(await _load(settings, env, limit), settings.key)


def _keep_apart(tasks: list[Task], where: str) -> list[Task]:
    """Scores and pass rates are kept by id, so tasks that differ must not share one."""
    firsts: dict[str, Task] = {}
    named = (task for task in tasks if "id" in task)
    shared = dict.fromkeys(task.id for task in named if _differs(firsts.setdefault(task.id, task), task))
    if not shared:
        return tasks
    count = sum(task.id in shared for task in tasks)
    examples = ", ".join(map(repr, itertools.islice(shared, NAMED_IDS))) + ", ..." * (len(shared) > NAMED_IDS)
    message = (
        f"{where}: {count} tasks share {len(shared)} id{'s' * (len(shared) > 1)} ({examples}). "
        "They are kept apart, each with a hash of its content after its id."
    )
    logging.getLogger("freewheel").warning(printable(message))
    return [
        Task(each, f"{each.id}#{each.content_hash()[:8]}") if each.id in shared else each for each in tasks
    ]


def _differs(first: Task, task: Task) -> bool:
    return first is not task and first != task


async def _load(settings: PlaySettings, env: type[Env], limit: int | None) -> list[Task]:
    if settings.tasks is not None:
        rows = itertools.islice(read_rows(settings.tasks, settings.split), limit or MAX_TASKS + 1)
        tasks = [
            Task(row) for row in with_columns((row for _, row in rows), settings.columns, settings.tasks)
        ]
        if not tasks:
            raise InputError(f"{settings.tasks} holds no task. Give it a row for each.")
        if len(tasks) > MAX_TASKS:
            raise InputError(f"{settings.tasks} holds over {MAX_TASKS:,} tasks. Use a part of it.")
        return tasks
    if settings.agent:
        raise InputError('there are no tasks. Set tasks = "file.jsonl".')
    if not overrides(env, "tasks"):
        raise InputError(
            f'there are no tasks. Set tasks = "file.jsonl", or give {env.__name__} a class method `tasks`.'
        )
    where = f"{env.__name__}.tasks({settings.split!r}, options)"
    try:
        made = await _first(env.tasks(settings.split, dict(settings.options)), limit or MAX_TASKS + 1)
    except Exception as error:
        raise InputError(f"{where} failed: {describe_fault(error)}") from None
    if not made or len(made) > MAX_TASKS:
        raise InputError(f"{where} must give from 1 to {MAX_TASKS:,} tasks.")
    return [_generated_task(row, f"{where}, task {number}") for number, row in enumerate(made, start=1)]


class TaskSampler:
    """Deals every task once, in a new order each time round, without end. `position` is all its state."""

    def __init__(self, tasks: Sequence[Task], seed: str, position: int = 0) -> None:
        self._tasks, self._seed, self.position = tasks, seed, position
        self._round, self._order = -1, list[Task]()

    def next_task(self, chance: Callable[[Task], float] = lambda task: 1.0) -> Task:
        """A task whose turn comes is passed over, but for the `chance` that it is given."""
        while (wanted := chance(task := self._draw())) < 1:
            if random.Random(f"{self._seed}@{self.position}").random() < wanted:
                break
        return task

    def _draw(self) -> Task:
        number, place = divmod(self.position, len(self._tasks))
        if number != self._round:
            self._round, self._order = number, list(self._tasks)
            random.Random(f"{self._seed}/{number}").shuffle(self._order)
        self.position += 1
        return self._order[place]


async def _first(rows: Any, count: int) -> list[Any]:
    """From an iterable, a coroutine that returns one, or an asynchronous generator."""
    if inspect.isawaitable(rows):
        rows = await rows
    if not inspect.isasyncgen(rows):
        return list(itertools.islice(rows, count))
    taken = []
    async for row in rows:
        taken.append(row)
        if len(taken) == count:
            break
    return taken


def _generated_task(row: object, place: str) -> Task:
    if not isinstance(row, Mapping):
        raise InputError(f"{place}: found a {type(row).__name__}. Each task is a dict.")
    try:
        check_nesting(dict(row))
        return Task(json.loads(json.dumps(dict(row))))  # as a resumed run will read it back
    except (TypeError, ValueError) as error:
        raise InputError(f"{place}: {error}. A task holds only what JSON can.") from None
