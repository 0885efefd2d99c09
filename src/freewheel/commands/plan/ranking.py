"""Which split is the fastest, and which others are too close to it for a simulation to tell."""

import math
from dataclasses import dataclass

from freewheel.commands.plan.splits import Option

MEASURED_ERROR = 0.21
"""The most by which the ratio of two choices' speeds was wrong, in docs/performance.md#scaling."""
STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Ranking:
    """Only splits that fit in memory take part."""

    fastest: Option | None
    too_close: list[Option]
    """Those that may well be faster in a real run, with the likeliest first."""


def rank(options: list[Option]) -> Ranking:
    fitting = [option for option in options if not option.too_large]
    if not fitting:
        return Ranking(None, [])
    fastest, *others = sorted(fitting, key=lambda option: -option.forecast.steps_per_hour)
    too_close = [other for other in others if _lead(fastest, other) <= _margin(fastest, other)]
    return Ranking(fastest, too_close)


def _lead(faster: Option, slower: Option) -> float:
    return faster.forecast.steps_per_hour / slower.forecast.steps_per_hour - 1


def _margin(one: Option, other: Option) -> float:
    """A simulation of few or uneven steps can be less sure than those whose error was measured."""
    noise = STANDARD_ERRORS * math.hypot(one.forecast.standard_error, other.forecast.standard_error)
    return max(MEASURED_ERROR, noise)
