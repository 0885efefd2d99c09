"""Seeded streams of rewards, healthy or not, as the rows of metrics that a run would log."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

from freewheel.config.loading import load_recipe
from freewheel.monitoring.batch_metrics import CLIPPED_SHARE
from freewheel.monitoring.health.alarms import ALARMS
from freewheel.monitoring.health.monitor import HealthMonitor

STEPS = 200
GROUP = 8
PASS_RATES = (0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 0.95)
BATCHES = (16, 32, 64, 128, 512)
TASKS = ("alike", "varied", "all-or-none")
OUTLIERS = ("none", "lone", "frequent")
PROMPT_STEPS = 5
SLIDE_STEPS = 60
# The other alarms read metrics that these streams lack.
RECIPE = load_recipe("vault-grpo", {"health.ignore": sorted(ALARMS.keys() - {"reward_falling"})})

Trend = Literal["steady", "rise", "fall", "slide"]


@dataclass(frozen=True)
class Stream:
    """A synthetic run whose true pass rate is known, so that an alarm on it is plainly right or wrong."""

    trend: Trend
    pass_rate: float
    batch: int
    tasks: str = "alike"
    """Whether every task has the pass rate, each has its own around that, or each always passes or fails."""
    outliers: str = "none"
    """Rewards of 20 or 100, either way: none, a lone one in a twentieth of the steps, or 1 in 200."""
    scale: float = 1.0
    offset: float = 0.0
    remaining: float = 0.0
    """The share of the pass rate that a fall or a slide leaves."""
    start: int = 60
    """The first step of a fall or a slide."""
    seed: int = 0

    @property
    def deadline(self) -> int:
        """The step by which it should be a collapse."""
        return self.start + (PROMPT_STEPS if self.trend == "fall" else SLIDE_STEPS) - 1

    def pass_rates(self) -> np.ndarray:
        steps = np.arange(1, STEPS + 1)
        if self.trend == "rise":
            return np.interp(steps, [1, self.start], [self.pass_rate / 4, self.pass_rate])
        end = {"steady": STEPS + 2, "fall": self.start, "slide": self.deadline}[self.trend]
        first = STEPS + 1 if self.trend == "steady" else self.start - 1
        return np.interp(steps, [first, end], [self.pass_rate, self.remaining * self.pass_rate])

    def rewards(self) -> np.ndarray:
        """By step, group and episode."""
        rng = np.random.default_rng(self.seed)
        groups = (STEPS, self.batch // GROUP, 1)
        rates = np.broadcast_to(self.pass_rates()[:, None, None], groups)
        if self.tasks == "all-or-none":
            rates = rng.random(groups) < rates
        elif self.tasks == "varied":
            rates = rng.beta(2 * rates + 1e-9, 2 * (1 - rates) + 1e-9)
        rewards = (rng.random((*groups[:2], GROUP)) < rates).astype(float)
        is_outlier = np.zeros(rewards.shape, dtype=bool)
        if self.outliers == "lone":
            is_outlier[:, 0, 0] = rng.random(STEPS) < 0.05
        elif self.outliers == "frequent":
            is_outlier = rng.random(rewards.shape) < 0.005
        rewards[is_outlier] = rng.choice([-100, -20, 20, 100], is_outlier.sum())
        return self.scale * (rewards + self.offset)

    def rows(self) -> Iterator[dict[str, float]]:
        rewards = self.rewards()
        ordered = np.sort(rewards.reshape(STEPS, -1))[:, :, None, None]
        tail = math.ceil(CLIPPED_SHARE * self.batch)
        clipped = rewards.clip(ordered[:, tail], ordered[:, -1 - tail])
        for step, (plain, clipped_metrics) in enumerate(
            zip(_measure(rewards), _measure(clipped), strict=True), start=1
        ):
            metrics = {f"reward{end}": value for end, value in plain.items()}
            if clipped_metrics["_std"] < plain["_std"] / 1.5:
                metrics |= {f"reward_clipped{end}": value for end, value in clipped_metrics.items()}
            row = {"step": step, "train/episodes": self.batch, "source/vault/scored": self.batch}
            yield row | {f"source/vault/{name}": value for name, value in metrics.items()}

    def first_collapse(self) -> int | None:
        monitor = HealthMonitor(RECIPE)
        for row in self.rows():
            monitor.observe(row)
            if monitor.collapse:
                return int(row["step"])
        return None

    @property
    def is_detectable(self) -> bool:
        """Whether a test that knew both pass rates could tell them apart by the deadline.

        A fall gets its five steps. A slide gets its last 15, against their mean rate.
        """
        window = PROMPT_STEPS if self.trend == "fall" else SLIDE_STEPS // 4
        # So many of a group's episodes tell as much as one independent episode.
        alike = {"alike": 1, "varied": 1 + (GROUP - 1) / 3, "all-or-none": GROUP}[self.tasks]
        later = self.pass_rates()[self.deadline - window : self.deadline].mean()
        return _are_distinguishable(int(window * self.batch / alike), self.pass_rate, float(later))


def streams(trend: Trend, count: int, seed: int = 0) -> Iterator[Stream]:
    """They go through every pass rate, batch, kind of task and kind of outlier in turn."""
    rng = np.random.default_rng([seed, *trend.encode()])
    cells = list(itertools.product(PASS_RATES, BATCHES, TASKS, OUTLIERS))
    order = itertools.cycle(rng.permutation(len(cells)))
    for index in itertools.islice(order, count):
        yield Stream(
            trend,
            *cells[index],
            scale=float(10 ** rng.uniform(-2, 3)),
            offset=float(rng.choice([0, 0, -0.5, -3, 50])),
            remaining=float(rng.choice([0, 0.1, 0.19])),
            start=int(rng.integers(30, 130)),
            seed=int(rng.integers(2**32)),
        )


def _measure(rewards: np.ndarray) -> list[dict[str, float]]:
    means = rewards.mean((1, 2))
    deviations = np.where(np.ptp(rewards, axis=(1, 2)) > 0, rewards.std((1, 2)), 0.0)
    errors = rewards.mean(2).std(1, ddof=1) / math.sqrt(rewards.shape[1])
    columns = zip(means.tolist(), deviations.tolist(), errors.tolist(), strict=True)
    return [{"": mean, "_std": deviation, "_error": error} for mean, deviation, error in columns]


@cache
def _are_distinguishable(count: int, rate: float, later: float) -> bool:
    """By an exact binomial test that misses 1 in 1,000, and errs in 1 of 500 streams of 200 looks."""
    false_alarms = found = 0.0
    for passes in range(count):
        false_alarms += _binomial(count, passes, rate)
        if false_alarms > 1e-5:
            break
        found += _binomial(count, passes, later)
    return found >= 0.999


def _binomial(count: int, passes: int, rate: float) -> float:
    if rate == 0:
        return float(passes == 0)
    ways = math.lgamma(count + 1) - math.lgamma(passes + 1) - math.lgamma(count - passes + 1)
    return math.exp(ways + passes * math.log(rate) + (count - passes) * math.log1p(-rate))
