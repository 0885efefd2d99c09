"""Tasks, which are rows of data with an id."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any


class Task(Mapping[str, Any]):
    """One problem to solve. It reads like the row it came from."""

    def __init__(self, row: Mapping[str, Any], id: str | None = None) -> None:
        self._row = dict(row)
        if id is not None:
            self.id = id

    @cached_property
    def id(self) -> str:
        """The row's `id`, else a hash of its content. Rows that share an `id` get both."""
        if self._row.get("id") not in (None, ""):
            return str(self._row["id"])
        return self.content_hash()

    def content_hash(self) -> str:
        return hashlib.sha256(json.dumps(self._row, sort_keys=True).encode()).hexdigest()[:16]

    def __getitem__(self, key: str) -> Any:
        return self._row[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._row)

    def __len__(self) -> int:
        return len(self._row)

    def __repr__(self) -> str:
        return f"Task({self._row!r})"


def as_task(row: Mapping[str, Any]) -> Task:
    """A copy of a row that an environment's code has made. It must be JSON, since it is stored."""
    if not isinstance(row, Mapping):
        raise TypeError(f'a task is a dict, such as {{"question": ...}}, and not {row!r:.60}')
    return Task(json.loads(json.dumps(dict(row), allow_nan=False)))


@dataclass(frozen=True)
class ProposedTask:
    """An episode's task for another source: to be attempted so many times, or with 0 to be trained on."""

    source: str
    task: Task
    samples: int

    @classmethod
    def of(cls, source: str, row: Mapping[str, Any], samples: int) -> "ProposedTask":
        return cls(source, as_task(row), samples)
