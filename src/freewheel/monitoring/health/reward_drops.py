"""How large a fall in reward is, and how sure, in terms that depend on neither its scale nor its offset."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from statistics import fmean

COLLAPSE_LOSS = 0.72
"""A reward has collapsed if it loses this share of the way from its level down to the floor."""
COLLAPSE_RANGE = 0.5
"""A reward has also collapsed if it loses this share of the whole range from the floor to the ceiling."""
ALERT_SEVERITY = 0.65
SMALLEST_FALL = 0.2
"""The smallest fall that counts, as a share of the level. A shaped reward may fall by less with no harm, as
through a length penalty."""


@dataclass(frozen=True, slots=True)
class Rewards:
    """The rewards of one step, of one evaluation, or of several steps pooled."""

    step: int
    count: float
    mean: float
    variance: float
    error: float = 0.0
    """The standard error of the mean, by groups."""


def pool(parts: Sequence[Rewards]) -> Rewards:
    count = sum([part.count for part in parts])
    mean = sum([part.count * part.mean for part in parts]) / count
    variance = sum([part.count * (part.variance + (part.mean - mean) ** 2) for part in parts]) / count
    return Rewards(parts[-1].step, count, mean, variance)


@dataclass(frozen=True)
class Fall:
    """From the rewards `before` to those `after`, whose mean is lower.

    Rows of metrics hold only means and deviations. Exactly one pass-or-fail reward has the same two means and
    the same two deviations, so its values for a fail and a pass serve as the floor and the ceiling.
    """

    before: Rewards
    after: Rewards
    lowest: float = math.inf
    """The lowest level that the reward has held. The floor is no higher."""
    is_pass_or_fail: bool = False
    """Whether the reward does have just two values, so that the floor and the ceiling are exact."""

    @property
    def level(self) -> float:
        return self.before.mean

    @property
    def now(self) -> float:
        return self.after.mean

    @property
    def size(self) -> float:
        return self.level - self.now

    @cached_property
    def _bounds(self) -> tuple[float, float]:
        """The level's height over the floor, and the range from the floor to the ceiling."""
        # The variance of a pass-or-fail reward is (mean - floor) * (ceiling - mean).
        variance = self.before.variance
        skew = (variance - self.after.variance) / self.size - self.size
        width = math.hypot(skew, 2 * math.sqrt(variance))
        height = max(self.size, (width - skew) / 2 if skew <= 0 else 2 * variance / (width + skew))
        return height, max(width, height)

    @property
    def loss(self) -> float:
        """The share that is lost of the way from the level down to the floor."""
        if self._is_slight:
            return 0.0
        height, _ = self._bounds
        loss = self.size / max(height, self.level - self.lowest)
        # Shaping and penalties blur the floor. A fail then usually still scores about 0.
        fails_below_zero = self.is_pass_or_fail and height > self.level * (1 + 1e-6)
        if self.level > 0 and self.size > 0.3 * height and not fails_below_zero:
            return max(loss, self.size / self.level)
        return loss

    @property
    def severity(self) -> float:
        """1 or more is the size of a collapse."""
        if self._is_slight:
            return 0.0
        height, width = self._bounds
        whole_range = width + max(0.0, self.level - self.lowest - height)
        return max(self.loss / COLLAPSE_LOSS, self.size / whole_range / COLLAPSE_RANGE)

    @property
    def is_total(self) -> bool:
        """Whether next to nothing of the level is left."""
        height = self._bounds[0] if self.is_pass_or_fail or self.level <= 0 else self.level
        return self.size > 0.95 * height

    def may_leave_a_fifth(self, design_effect: float) -> bool:
        """Whether so few episodes could have shown this, had only a fifth of the level been left."""
        height, width = self._bounds
        passes = self.after.count / design_effect * height / width / 5
        return 1 - self.loss < min(0.4, (1 + 2 / math.sqrt(passes)) / 5)

    def evidence(self, design_effect: float) -> float:
        """The log of the ratio of likelihoods, of two pass rates against one.

        Unlike a count of standard errors, it stays true for a few episodes and for rates near 0 or 1.
        """
        height, width = self._bounds
        rate_before = height / width
        rate_after = (height - self.size) / width
        count_before = self.before.count / design_effect
        count_after = self.after.count / design_effect
        common = (count_before * rate_before + count_after * rate_after) / (count_before + count_after)
        return count_before * _divergence(rate_before, common) + count_after * _divergence(rate_after, common)

    def fits(self, rewards: Rewards) -> bool:
        """Whether these could all be at the floor or at the ceiling."""
        height, width = self._bounds
        over_floor = rewards.mean - self.level + height
        return abs(over_floor * (width - over_floor) - rewards.variance) <= 1e-6 * width * width

    @property
    def _is_slight(self) -> bool:
        return self.size < SMALLEST_FALL * abs(self.level) and not self.is_pass_or_fail


def find_fall(
    before: Sequence[Rewards], after: Sequence[Rewards], lowest: float, others: Sequence[Rewards] = ()
) -> Fall | None:
    """None unless the mean is lower. `others` help to tell whether the reward has just two values."""
    if not before or not after:
        return None
    is_pass_or_fail = False
    typical = _between(_typical(before), _typical(after))
    if typical:
        parts = [*before, *after, *others]
        fitting = [part for part in parts if typical.fits(part)]
        # Any two means fit some pair of values, so it takes a third to show anything.
        is_pass_or_fail = len({part.mean for part in fitting}) > 2 and len(fitting) >= 0.7 * len(parts)
        if is_pass_or_fail:  # the rest hold outliers
            before = [part for part in before if typical.fits(part)]
            after = [part for part in after if typical.fits(part)]
    fall = _between(pool(before), pool(after)) if before and after else None
    return fall and replace(fall, lowest=lowest, is_pass_or_fail=is_pass_or_fail)


def _between(before: Rewards, after: Rewards) -> Fall | None:
    is_over_rounding = before.mean - after.mean > 1e-9 * abs(before.mean) + 1e-100
    return Fall(before, after) if is_over_rounding else None


def _typical(parts: Sequence[Rewards]) -> Rewards:
    """The part with the median mean, among the two thirds with the lowest variances."""
    low_variance = sorted(parts, key=lambda part: part.variance)[: max(1, 2 * len(parts) // 3)]
    return sorted(low_variance, key=lambda part: part.mean)[len(low_variance) // 2]


def design_effect(steps: Sequence[Rewards], group_size: int) -> float:
    """How many of these episodes tell as much as one independent episode: 1, up to a group's size or more."""
    varied = [step for step in steps if step.variance]
    freedom = sum(max(0.0, step.count / group_size - 1) for step in varied)
    by_groups = float(group_size)
    if freedom:
        seen = [step.count * step.error**2 for step in varied]
        independent = [step.variance + step.error**2 for step in varied]
        # The first is the more exact, unless an outlier rules both of its sums.
        measured = max(sum(seen) / sum(independent), fmean(map(operator.truediv, seen, independent)))
        # It is only an estimate, so it is raised by its own standard error.
        by_groups = max(measured, min(by_groups, measured * (1 + math.sqrt(2 / freedom))))
    # Steps may differ by more than their groups do, as when slow tasks arrive together.
    moves = sorted(
        (first.mean - second.mean) ** 2 / (1 / first.count + 1 / second.count)
        for first, second in pairwise(steps)
    )[:-1]  # the largest may be a real change of level
    variance = pool(steps).variance
    by_steps = fmean(moves) / variance if moves and variance else 0.0
    is_over_chance = bool(moves) and by_steps > by_groups * (1 + math.sqrt(3 / len(moves)))
    return max(1.0, by_steps if is_over_chance else by_groups)


def _divergence(rate: float, other: float) -> float:
    shares = ((rate, other), (1 - rate, 1 - other))
    return sum(own * math.log(own / theirs) for own, theirs in shares if own > 0 and theirs > 0)
