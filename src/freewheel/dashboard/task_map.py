"""How often each task passed at each step, as a grid whose rows are in the order of first being solved."""

import math
import sqlite3
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

ROWS = 96
COLUMNS = 120
READ_AT_ONCE = 20_000
NEVER = 2**62
_QUERY = "SELECT rowid, * FROM attempts WHERE rowid >= ? ORDER BY rowid LIMIT ?"


class TaskMap:
    """The `attempts` table in memory, so that any part of the grid can be computed on demand."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[str, str], int] = {}
        self._attempts = array("q")
        """Four numbers for each attempt: the task's index, the step, the episodes and the passes."""
        self._last: tuple[Any, ...] = (0,)

    def update(self, db: sqlite3.Connection) -> None:
        if self._attempts and tuple(db.execute(_QUERY, (self._last[0], 1)).fetchone() or ()) != self._last:
            self._numbers = {}
            self._attempts = array("q")
            self._last = (0,)  # the folder now holds another run
        for _, step, source, task, episodes, passes in self._new_rows(db):
            number = self._numbers.setdefault((source, task), len(self._numbers))
            self._attempts.extend((number, step, episodes, passes))

    def grid(self, source: str | None, first: int, last: int, top: int, bottom: int | None) -> dict[str, Any]:
        """The map's cells for the tasks ranked `top` up to `bottom`.

        A cell is `height` tasks by `width` steps.
        """
        names = list(self._numbers)
        task, step, episodes, passes = np.array(self._attempts, np.int64).reshape(-1, 4).T
        solved = np.full(len(names), NEVER)
        np.minimum.at(solved, task[passes > 0], step[passes > 0])
        ranked = np.argsort(solved, kind="stable")
        if source is not None:
            ranked = ranked[np.array([name == source for name, _ in names], bool)[ranked]]
        shown = ranked[top:bottom]
        last = min(last, int(step.max(initial=1)))
        first = min(max(first, 1), last)
        height = max(1, math.ceil(len(shown) / ROWS))
        width = math.ceil((last - first + 1) / COLUMNS)
        shape = math.ceil(len(shown) / height), (last - first) // width + 1

        row_of = np.full(len(names), -1)
        row_of[shown] = np.arange(len(shown)) // height
        inside = (row_of[task] >= 0) & (step >= first) & (step <= last)
        cells = row_of[task[inside]] * shape[1] + (step[inside] - first) // width
        counts = [
            np.bincount(cells, values[inside], math.prod(shape)).astype(int).reshape(shape).tolist()
            for values in (episodes, passes)
        ]
        rows = []
        for index, (played, passed) in enumerate(zip(*counts, strict=True)):
            band = shown[index * height : (index + 1) * height]
            middle = int(solved[band[len(band) // 2]])
            first_source, first_task = names[band[0]]
            rows.append(
                {
                    "source": first_source,
                    "task": first_task,
                    "tasks": len(band),
                    "solved_at": None if middle == NEVER else middle,
                    "episodes": played,
                    "passes": passed,
                }
            )
        totals = {"tasks": len(ranked), "solved": int((solved[ranked] < NEVER).sum())}
        return totals | {
            "top": top,
            "first": first,
            "last": last,
            "height": height,
            "width": width,
            "rows": rows,
        }

    def _new_rows(self, db: sqlite3.Connection) -> Iterator[sqlite3.Row]:
        """In short reads, since a long one makes a run's WAL file grow."""
        while True:
            rows = db.execute(_QUERY, (self._last[0] + 1, READ_AT_ONCE)).fetchall()
            if not rows:
                return
            yield from rows
            self._last = tuple(rows[-1])
