"""A run's spans, as the share of any stretch of time that each worker gave to each activity."""

from array import array
from collections import defaultdict

import numpy as np

from freewheel.dashboard.curves import Numbers, is_number
from freewheel.store.tail import Tail


class Timeline:
    """A run's spans.jsonl in memory, for drawing what each worker did over any range of time."""

    def __init__(self, tail: Tail) -> None:
        self.tail = tail
        self._spans: dict[tuple[str, str], array[float]] = defaultdict(lambda: array("d"))
        """For each worker and activity: start, end and busy seconds, span after span."""

    def update(self) -> None:
        if self.tail.rewind_if_rewritten():
            self._spans.clear()
        for row in self.tail.rows():
            times = [row.get("start"), row.get("end"), row.get("busy")]
            if "worker" in row and "activity" in row and all(map(is_number, times)):
                self._spans[str(row["worker"]), str(row["activity"])].extend(times)  # type: ignore[arg-type]
            else:
                self.tail.damaged += 1

    @property
    def extent(self) -> tuple[float, float]:
        start = min((spans[0] for spans in self._spans.values()), default=0)
        end = max((spans[-2] for spans in self._spans.values()), default=0)
        return start, end

    def shares(self, edges: Numbers) -> dict[str, dict[str, Numbers]]:
        """Between each edge and the next."""
        workers: dict[str, dict[str, Numbers]] = defaultdict(dict)
        for (worker, activity), spans in self._spans.items():
            start, end, busy = np.array(spans).reshape(-1, 3).T
            total = np.cumsum(busy)
            times = np.maximum.accumulate(np.stack([start, end], 1).ravel())
            so_far = np.interp(edges, times, np.stack([total - busy, total], 1).ravel())
            workers[worker][activity] = np.clip(np.diff(so_far) / np.diff(edges), 0, 1)
        return workers
