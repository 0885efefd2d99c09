"""A run's spans, as the share of any stretch of time that each worker gave to each activity."""

from array import array
from collections import defaultdict
from functools import partial

import numpy as np

from freewheel.dashboard.curves import Numbers, is_number
from freewheel.store.readers.tail import Tail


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

    def shares(self, starts: Numbers, ends: Numbers, slices: int) -> dict[str, dict[str, Numbers]]:
        """In each of so many equal slices of some periods, which are laid end to end."""
        offsets = np.concatenate([[0], np.cumsum(ends - starts)])
        edges = np.linspace(0, offsets[-1], slices + 1)
        period = np.searchsorted(offsets[:-1], edges, side="right") - 1
        edge_times = starts[period] + edges - offsets[period]
        workers: dict[str, dict[str, Numbers]] = defaultdict(dict)
        for (worker, activity), spans in self._spans.items():
            start, end, busy = np.array(spans).reshape(-1, 3).T
            total = np.cumsum(busy)
            times = np.maximum.accumulate(np.stack([start, end], 1).ravel())
            busy_until = partial(np.interp, xp=times, fp=np.stack([total - busy, total], 1).ravel())
            between_periods = np.concatenate([[0], np.cumsum(busy_until(starts[1:]) - busy_until(ends[:-1]))])
            so_far = busy_until(edge_times) - between_periods[period]
            workers[worker][activity] = np.clip(np.diff(so_far) / np.diff(edges), 0, 1)
        return workers
