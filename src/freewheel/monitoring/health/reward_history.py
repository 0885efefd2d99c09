"""One source's reward over time: the best level that it has held, and whether it has fallen from that."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

from freewheel.monitoring.health.reward_drops import ALERT_SEVERITY, Fall, Rewards, design_effect, find_fall

REMEMBERED_STEPS = 140
FEWEST_STEPS = 3
LEVEL_WINDOWS = (5, 10, 20, 40, 80, REMEMBERED_STEPS)
LEVEL_ERRORS = 4.5
"""A level is ranked by its mean less so many standard errors, so a few lucky steps aren't the best."""
ADAPTIVE_STEPS = 30
"""How long a level counts where the tasks adapt to the policy."""
COLLAPSE_STEPS = 5
FALL_WINDOWS = (1, 2, 3, COLLAPSE_STEPS, 8, 12, 20, 35, 60)
ALERT_EVIDENCE = 9.0
COLLAPSE_EVIDENCE = 10.0
"""Chance gives that much about once in 100,000 looks, before the fall's size is asked for."""
SLOW_FALL_EVIDENCE = 1.5
"""What a fall over many steps needs besides, since several lengths are tried and it can wait."""
SETTLED_STEPS = 30
"""A level that rests on fewer is doubted, even if the run has had no more."""
OUTLYING_VARIANCE = 4.0
"""Times the usual. A step with more holds an outlying reward, and says little about the level."""


@dataclass(frozen=True)
class RewardFall:
    """A fall from the best level that is too large to be chance."""

    fall: Fall
    is_large: bool
    """Whether it has the size of a collapse."""
    is_collapse: bool
    began: int
    """The first step that shows it."""


class RewardHistory:
    """The rewards of a source's recent steps, and the run of steps with the best level: its peak."""

    def __init__(self, group_size: int) -> None:
        self._group_size = group_size
        self._steps: deque[Rewards] = deque(maxlen=REMEMBERED_STEPS)
        self._peak: list[Rewards] = []
        self._noise = 0.0
        """How much a step's mean varies by chance."""
        self.lowest = math.inf
        """The lowest level before the best."""
        self._lowest_ever = math.inf
        self.is_adaptive = False
        """Whether a curriculum or self-play picks the tasks. The reward then falls by design."""

    @property
    def peak_step(self) -> int | None:
        """No fall can be found to have begun by this step."""
        return self._peak[-1].step if self._peak else None

    def add(self, rewards: Rewards, clipped: Rewards | None) -> None:
        """`clipped` lacks the most extreme rewards, which may be outliers or just rare passes."""
        if clipped and rewards.variance > 2 * _usual_variance(self._steps):
            rewards = clipped
        self._steps.append(rewards)
        if len(self._steps) >= COLLAPSE_STEPS:
            level = max(rewards.mean for rewards in list(self._steps)[-COLLAPSE_STEPS:])
            self._lowest_ever = min(self._lowest_ever, level)
        self._update_peak()

    def rewind(self, step: int) -> None:
        while self._steps and self._steps[-1].step > step:
            self._steps.pop()
        self._peak = [rewards for rewards in self._peak if rewards.step <= step]
        self._lowest_ever = self.lowest
        self._update_peak()

    def fall(self) -> RewardFall | None:
        """The most severe fall that the last few steps, or the last many, show."""
        if not self._peak:
            return None
        steps = list(self._steps)
        falls = [found for window in self._low_windows(steps) for found in self._falls_in(steps, window)]
        return max(falls, key=lambda found: (found.is_collapse, found.fall.severity), default=None)

    def _update_peak(self) -> None:
        steps = list(self._steps)
        if self.is_adaptive:
            steps = steps[-ADAPTIVE_STEPS:]
            self._peak = [rewards for rewards in self._peak if rewards.step >= steps[0].step] if steps else []
        if len(self._peak) < FEWEST_STEPS:
            self._peak = []
        if len(steps) < FEWEST_STEPS:
            return
        limit = OUTLYING_VARIANCE * _usual_variance(steps)
        usual = [rewards for rewards in steps if rewards.variance <= limit]
        moves = [(first.mean - second.mean) ** 2 / 2 for first, second in pairwise(usual)]
        noise = math.sqrt(max(sum(moves), sum(rewards.error**2 for rewards in usual)) / len(usual))
        jumps = sorted(abs(first.mean - second.mean) for first, second in pairwise(steps))
        self._noise = jumps[2 * (len(jumps) - 1) // 3] / 1.4

        def rank(window: list[Rewards]) -> tuple[float, int, int]:
            means = [rewards.mean for rewards in window if rewards.variance <= limit]
            if len(window) >= 10 and 4 * len(means) < len(window):  # no outliers, but a new spread
                means = [
                    rewards.mean for rewards in _within(window, OUTLYING_VARIANCE * _usual_variance(window))
                ]
            level = fmean(means) - LEVEL_ERRORS * noise / math.sqrt(len(means)) if means else -math.inf
            return level, len(window), window[-1].step

        windows = [steps[-length:] for length in LEVEL_WINDOWS if length < 2 * len(steps)]
        peak = max(filter(None, [self._peak, *windows]), key=rank)
        if peak is not self._peak:
            self._peak = peak
            self.lowest = self._lowest_ever

    def _falls_in(self, steps: list[Rewards], window: int) -> Iterator[RewardFall]:
        after = steps[-window:]
        before = [rewards for rewards in self._peak if rewards.step < after[0].step]
        if len(before) < FEWEST_STEPS:
            return
        for limit in _variance_limits(before, after):
            fall = find_fall(_within(before, limit), _within(after, limit), self.lowest)
            least_severity = 1 if self.is_adaptive else ALERT_SEVERITY
            if fall is None or fall.severity < least_severity:
                continue
            earlier = _within(steps[:-window], limit)
            if fall.is_pass_or_fail:
                earlier = [rewards for rewards in earlier if fall.fits(rewards)]
            if len({rewards.mean for rewards in earlier}) < 2:  # they say nothing of the noise
                earlier = [*before, *after]
            correlation = design_effect(earlier, self._group_size)
            # The level is the best of several windows, which inflates the evidence by about this much.
            selection_bias = math.log(max(1, max(SETTLED_STEPS, len(steps) - window) / len(before)))
            evidence = (
                fall.evidence(correlation)
                - selection_bias
                - (SLOW_FALL_EVIDENCE if window > COLLAPSE_STEPS else 0)
            )
            if evidence >= ALERT_EVIDENCE:
                is_large = (
                    fall.is_total
                    if self.is_adaptive
                    else fall.severity >= 1 or fall.may_leave_a_fifth(correlation)
                )
                is_collapse = is_large and window >= COLLAPSE_STEPS and evidence >= COLLAPSE_EVIDENCE
                yield RewardFall(fall, is_large, is_collapse, self._beginning(fall, before[-1].step, limit))

    def _low_windows(self, steps: list[Rewards]) -> Iterator[int]:
        """A quick look, which spares most steps of a healthy run the full test."""
        peak = [rewards.mean for rewards in self._peak]
        means = [rewards.mean for rewards in steps]
        # Outliers may move a mean either way, and rare passes don't move a median.
        level = max(fmean(peak), median(peak))

        def gap(window: int) -> float:
            return level - min(fmean(means[-window:]), median(means[-window:]))

        recent_gap = gap(COLLAPSE_STEPS)
        for window in FALL_WINDOWS:
            if len(steps) < window + FEWEST_STEPS or (window > COLLAPSE_STEPS and recent_gap <= 0):
                return
            size = gap(window)
            is_over = window > COLLAPSE_STEPS and recent_gap < size / 2
            if not is_over and size > 3 * self._noise * math.sqrt(1 / len(peak) + 1 / window):
                yield window

    def _beginning(self, fall: Fall, peak_step: int, limit: float) -> int:
        """The step from which the reward's shortfall has been adding up."""
        steps = [rewards for rewards in self._steps if rewards.step > peak_step]
        began = peak_step + 1
        shortfall = 0.0
        for rewards in _within(steps, limit):
            shortfall = max(0.0, shortfall + fall.level - fall.size / 4 - rewards.mean)
            if not shortfall:
                began = rewards.step + 1
        return min(began, steps[-1].step)


def _usual_variance(steps: Iterable[Rewards]) -> float:
    """The median variance of the steps whose rewards differ.

    With a rare pass or a rare fail, most steps have none that do.
    """
    return median([rewards.variance for rewards in steps if rewards.variance] or [0.0])


def _variance_limits(before: list[Rewards], after: list[Rewards]) -> set[float]:
    """Two estimates of which steps hold outliers. They differ only if most steps' rewards are all equal."""
    limits = set()
    later = median(rewards.variance for rewards in after)
    for earlier in (median(rewards.variance for rewards in before), _usual_variance(before)):
        limit = OUTLYING_VARIANCE * max(earlier, later)
        means = [rewards.mean for rewards in _within([*before, *after], limit)]
        # A mixture of the levels that whole steps have had is no outlier.
        limits.add(max(limit, (max(means) - min(means)) ** 2 / 2))
    return limits


def _within(steps: Sequence[Rewards], limit: float) -> list[Rewards]:
    return [rewards for rewards in steps if rewards.variance <= limit]
