"""A run's metrics, kept by column, and downsampled to what a chart can show."""

import math
from array import array
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from freewheel.store.readers.tail import Tail

Numbers = NDArray[np.float64]
POINTS = 400


class Metrics:
    """A run's metrics.jsonl in memory, so that a chart of any metric needs no pass over the file."""

    def __init__(self, tail: Tail, *, has_times: bool = True) -> None:
        self.tail = tail
        self._has_times = has_times
        self._columns: dict[str, tuple[array[float], array[float]]] = defaultdict(
            lambda: (array("d"), array("d"))
        )

    @property
    def keys(self) -> list[str]:
        return sorted(self._columns)

    def update(self) -> None:
        columns = self._columns
        if self.tail.rewind_if_rewritten():
            columns.clear()
        for row in self.tail.rows():
            step = row.pop("step", None)
            seconds = row.pop("time", None) if self._has_times else 0
            if not (is_number(step) and is_number(seconds)):
                self.tail.damaged += 1
                continue
            if "train/episodes" in row:
                row["time/elapsed"] = seconds
            for key, value in row.items():
                if type(value) in (float, int):
                    steps, values = columns[key]
                    steps.append(step)
                    values.append(value)

    def column(self, key: str, first: float = 0, last: float = math.inf) -> tuple[Numbers, Numbers]:
        """One metric's steps and values, in order."""
        steps, values = (np.array(column, float) for column in self._columns.get(key, ((), ())))
        inside = np.flatnonzero((steps >= first) & (steps <= last))
        inside = inside[np.argsort(steps[inside], kind="stable")]
        return steps[inside], values[inside]

    def latest(self, key: str) -> float | None:
        return self._columns[key][1][-1] if key in self._columns else None

    def curve(self, key: str, first: int, last: int) -> dict[str, Any]:
        """Past `POINTS`, each point is the mean of `width` steps. Their extremes keep a spike visible."""
        steps, values = self.column(key, first, last)
        if len(steps) <= POINTS:
            return {"width": 1, "steps": steps.astype(int).tolist(), "values": rounded(values)}
        width = math.ceil((steps[-1] - steps[0] + 1) / POINTS)
        buckets, starts, counts = np.unique((steps - 1) // width, return_index=True, return_counts=True)
        return {
            "width": width,
            "steps": np.minimum((buckets + 1) * width, steps[-1]).astype(int).tolist(),
            "values": rounded(np.add.reduceat(values, starts) / counts),
            "low": rounded(np.minimum.reduceat(values, starts)),
            "high": rounded(np.maximum.reduceat(values, starts)),
        }


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e15


def rounded(values: Numbers) -> list[float]:
    return [float(f"{value:.5g}") for value in values.tolist()]
