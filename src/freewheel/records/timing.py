"""Records of how long things took."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class Span:
    """A period that a worker spent on one activity. Short gaps inside it are left out of `busy`."""

    activity: str
    start: float
    end: float
    busy: float


def median_and_p99(seconds: Sequence[float]) -> tuple[float, float]:
    """The median and the 99th percentile, each a value that was seen."""
    ordered = sorted(seconds)
    return ordered[len(ordered) // 2], ordered[len(ordered) * 99 // 100]
