"""One side of a comparison: an evaluation's episodes at one step, from a run or from a folder of `eval`."""

import json
import sqlite3
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Protocol

from freewheel.errors import InputError
from freewheel.model.folder import read_json
from freewheel.records import Task
from freewheel.redaction import Secrets
from freewheel.store.episodes import LOWEST_REWARD, SECRETS
from freewheel.store.files import read_lines
from freewheel.store.folder import RunFolder


class FolderReader(Protocol):
    """Reads a folder without changing it."""

    folder: RunFolder
    name: str

    def database(self) -> AbstractContextManager[sqlite3.Connection]: ...
    def check_inside(self, path: Path) -> Path: ...
    def recipe(self) -> dict[str, Any]: ...
    def secrets(self) -> Secrets: ...


class Sample(NamedTuple):
    """What a comparison needs of an episode."""

    id: int
    reward: float | None
    calls_a_tool: bool


@dataclass(slots=True)
class TaskSamples:
    """One task's episodes on one side."""

    task: Task
    samples: list[Sample] = field(default_factory=list)

    def mean_reward(self, lowest: float) -> float:
        return fmean(lowest if sample.reward is None else sample.reward for sample in self.samples)

    def episode_id(self, pick: Callable[..., Sample], lowest: float) -> int:
        """With `max` that of its best episode, and with `min` that of its worst."""
        return pick(self.samples, key=lambda sample: lowest if sample.reward is None else sample.reward).id


def evaluated_steps(reader: FolderReader) -> dict[str, list[int]]:
    """The steps that have episodes, by evaluation."""
    steps: dict[str, list[int]] = {}
    with reader.database() as db:
        query = "SELECT DISTINCT evaluation, step FROM episodes WHERE evaluation > '' ORDER BY 1, 2"
        for name, step in db.execute(query):
            steps.setdefault(name, []).append(step)
    return steps


def side_label(reader: FolderReader, step: int) -> str:
    return reader.name if reader.folder.is_evaluation else f"{reader.name}@{step}"


class Side:
    """Making one reads a few numbers for each episode."""

    def __init__(self, reader: FolderReader, evaluation: str, step: int) -> None:
        self.reader = reader
        self.evaluation = evaluation
        self.step = step
        self.label = side_label(reader, step)
        self.metrics = self._read_metrics()
        """Empty until it has finished. It is read first, since an evaluation may finish meanwhile."""
        self.tasks: dict[str, TaskSamples] = {}
        self.reward_versions: set[str] = set()
        self.quoted_secrets: set[str] = set()
        with reader.database() as db:
            self.lowest_reward = float(db.execute(LOWEST_REWARD, (evaluation,)).fetchone()[0])
            details = f"json_extract(details, '$.task', '$.reward_version', '$.{SECRETS}')"
            query = f"""
                SELECT id, task_id, reward, tools, {details}
                FROM episodes WHERE evaluation = ? AND step = ? ORDER BY id"""
            for row in db.execute(query, (evaluation, step)):
                self._add(*row)
        if not self.tasks:
            steps = ", ".join(map(str, evaluated_steps(reader).get(evaluation, ()))) or "none"
            raise InputError(
                f"{reader.name} has no episodes of {evaluation} at step {step}. "
                f"The steps that it has: {steps}."
            )

    def _read_metrics(self) -> dict[str, Any]:
        prefix = f"eval/{self.evaluation}/"
        found: dict[str, Any] = {}
        for row in read_lines(self.reader.check_inside(self.reader.folder.metrics)):
            if row.get("step") == self.step and f"{prefix}episodes" in row:
                found = {key.removeprefix(prefix): value for key, value in row.items()}
        return found

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Its table of the stored recipe. A run that was resumed has only its latest."""
        tables = self.reader.recipe().get("eval", ())
        return next((table for table in tables if table.get("name") == self.evaluation), {})

    @property
    def is_served(self) -> bool:
        return bool(self._header.get("url"))

    @property
    def reward_aliases(self) -> dict[str, str]:
        return dict(self._header.get("reward_aliases", {}))

    @cached_property
    def _header(self) -> dict[str, Any]:
        folder = self.reader.folder
        return read_json(self.reader.check_inside(folder.evaluation)) if folder.is_evaluation else {}

    def _add(self, id: int, task_id: str, reward: float | None, tools: str, details: str) -> None:
        row, reward_version, secrets = json.loads(details)
        if task_id not in self.tasks:
            self.tasks[task_id] = TaskSamples(Task(row, task_id))
        self.tasks[task_id].samples.append(Sample(id, reward, bool(tools)))
        self.quoted_secrets.update(secrets or ())
        if reward_version:
            self.reward_versions.add(reward_version)
