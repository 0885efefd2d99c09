"""Compares rises in a source's reward with its audit, a score that nothing is trained on."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from freewheel.monitoring.health.history import Row

Label: TypeAlias = Literal["confirmed", "suspect", "unaudited"]

JUMP_STEPS = 5
PLATEAU_STEPS = 10
LOOK_BACK_STEPS = 25
FEWEST_AUDITS = 10
# A rise, in deviations of an episode's reward. For a reward of 0 or 1, these are about 0.25 and 0.15.
JUMP_SIZE = 0.5
SLOW_RISE_SIZE = 0.3
# A slow rise is looked at on every step of a long run, so it takes more to be sure of it.
JUMP_ERRORS = 2.5
SLOW_RISE_ERRORS = 3.5
NEGLIGIBLE_RISE = 0.05
"""A rise by a smaller share of the reward, as from a length penalty on a solved task, is ignored."""
OUTLYING_DEVIATION = 3.0
"""Times that of the steps just before."""
PATIENCE_STEPS = 15
"""How long a jump waits for enough audits."""


@dataclass(frozen=True)
class Sample:
    """Sums over episodes, so that samples can be pooled."""

    count: float = 0.0
    total: float = 0.0
    squares: float = 0.0
    total_variance: float = 0.0

    @classmethod
    def of(cls, count: float, mean: float, std: float, error: float = 0.0) -> "Sample":
        return cls(count, count * mean, count * (std**2 + mean**2), (count * error) ** 2)

    def __add__(self, other: "Sample") -> "Sample":
        return Sample(
            self.count + other.count,
            self.total + other.total,
            self.squares + other.squares,
            self.total_variance + other.total_variance,
        )

    @property
    def mean(self) -> float:
        return self.total / (self.count or 1)

    @property
    def std(self) -> float:
        variance = self.squares / (self.count or 1) - self.mean**2
        return math.sqrt(variance) if variance > 1e-12 * self.mean**2 else 0.0  # less is a rounding error


@dataclass(frozen=True)
class PooledSteps:
    """The rewards and audits of consecutive steps, pooled."""

    first: int
    last: int
    reward: Sample
    audit: Sample

    @classmethod
    def of(cls, row: Row, source: str) -> "PooledSteps":
        def read(*names: str) -> list[float]:
            return [row.get(f"source/{source}/{name}", 0.0) for name in names]

        reward = Sample.of(*read("scored", "reward", "reward_std", "reward_error"))
        return cls(row["step"], row["step"], reward, Sample.of(*read("audited", "audit", "audit_std")))


def pool_steps(ranges: Iterable[PooledSteps]) -> PooledSteps:
    parts = list(ranges)
    reward = sum((steps.reward for steps in parts), Sample())
    audit = sum((steps.audit for steps in parts), Sample())
    return PooledSteps(parts[0].first, parts[-1].last, reward, audit)


@dataclass(frozen=True)
class Rise:
    """A rise in a source's reward. Reward and audit count in their own deviations, so scales may differ."""

    source: str
    before: PooledSteps
    after: PooledSteps

    def exceeds(self, size: float, errors: float) -> bool:
        """Whether it is over `size` deviations of an episode's reward, and over `errors` standard errors."""
        old = self.before.reward
        new = self.after.reward
        error = math.sqrt(old.total_variance / old.count**2 + new.total_variance / new.count**2)
        least = max(errors * error, NEGLIGIBLE_RISE * abs(old.mean) if size else 0.0)
        return _gain(old, new) > size and new.mean - old.mean > least

    def label(self, errors: float) -> Label:
        """`errors` is how many standard errors it takes to be sure."""
        old = self.before.audit
        new = self.after.audit
        if min(old.count, new.count) < FEWEST_AUDITS:
            return "unaudited"
        reward = _gain(self.before.reward, self.after.reward)
        audit = _gain(old, new)
        error = math.sqrt(1 / old.count + 1 / new.count)
        if audit > max(errors * error, reward / 3):
            return "confirmed"
        # Well short of what an honest rise would give, and not near it either.
        return "suspect" if audit < min(reward / 3, 0.8 * reward - errors * error) else "unaudited"


@dataclass(frozen=True)
class Verdict:
    """What the audit says of a rise in reward, which was either a jump or slow."""

    rise: Rise
    label: Label
    is_jump: bool


class AuditMonitor:
    """Jumps are judged against the plateau before them, and slow rises against the last level that stood."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._recent: deque[PooledSteps] = deque(maxlen=LOOK_BACK_STEPS)
        self._deviations: deque[float] = deque(maxlen=2)
        self._jump: Rise | None = None
        self._jump_seen_at = 0
        self._last_jump = 0
        self._baseline: PooledSteps | None = None
        self._suspect_since: int | None = None
        self._is_baseline_trusted = True
        self._past_suspects: list[range] = []

    def is_suspect(self, version: int) -> bool:
        is_open = self._suspect_since is not None and version >= self._suspect_since
        return is_open or any(version in steps for steps in self._past_suspects)

    @property
    def undecided_since(self) -> int | None:
        """The earliest version that may yet turn out to be suspect."""
        if self._baseline is None:
            return 1
        if not self._baseline.audit.count:
            return None
        if self._jump:
            plateau = self._jump.before
        elif self._recent:
            plateau = self._recent[0]
        else:
            plateau = self._baseline
        return min(self._baseline.last, plateau.last) + 1

    def observe(self, row: Row) -> Verdict | None:
        if f"source/{self._source}/reward" not in row:
            return None
        steps = PooledSteps.of(row, self._source)
        earlier = max(self._deviations, default=0.0)
        self._deviations.append(steps.reward.std)
        if steps.reward.std > OUTLYING_DEVIATION * earlier > 0:
            return None  # pooled with the others, one outlying reward would hide every rise
        self._recent.append(steps)
        verdict = self._follow_jump(row["step"])
        if verdict or self._jump:
            return verdict
        return self._follow_slow_rise()

    def conclude(self) -> Verdict | None:
        """Label a jump by what is known so far."""
        rise = self._jump
        if rise is None:
            return None
        self._jump = None
        self._last_jump = rise.after.last
        label = rise.label(JUMP_ERRORS)
        if label == "suspect":
            if self._suspect_since is not None:
                return None  # more of what has been reported
            self._baseline = rise.before
            self._suspect_since = rise.before.last + 1
        return Verdict(rise, label, is_jump=True)

    def rewind(self, version: int, now: int) -> None:
        while self._recent and self._recent[-1].last > version:
            self._recent.pop()
        self._jump = None
        if self._suspect_since is not None and self._suspect_since > version:
            self._clear_suspicion(now)

    def restart(self) -> None:
        """A suspect policy stays suspect under a new reward, until it makes a rise that is confirmed."""
        self._is_baseline_trusted = self._suspect_since is None
        self._recent.clear()
        self._jump = None
        self._baseline = None

    def _follow_jump(self, step: int) -> Verdict | None:
        recent = [steps for steps in self._recent if steps.first > self._last_jump]
        if self._jump is not None:
            since = [steps for steps in recent if steps.first >= self._jump.after.first][-PLATEAU_STEPS:]
            self._jump = Rise(self._source, self._jump.before, pool_steps(since))
        elif len(recent) >= 2 * JUMP_STEPS:
            plateau = pool_steps(recent[:-JUMP_STEPS][:PLATEAU_STEPS])
            rise = Rise(self._source, plateau, pool_steps(recent[-JUMP_STEPS:]))
            if rise.exceeds(JUMP_SIZE, 4):
                self._jump = rise
                self._jump_seen_at = step
        if self._jump is None:
            return None
        may_learn_more = (
            self._jump.before.audit.count >= FEWEST_AUDITS and step < self._jump_seen_at + PATIENCE_STEPS
        )
        return None if self._jump.label(JUMP_ERRORS) == "unaudited" and may_learn_more else self.conclude()

    def _follow_slow_rise(self) -> Verdict | None:
        since = [
            steps for steps in self._recent if self._baseline is None or steps.first > self._baseline.last
        ]
        if len(since) < PLATEAU_STEPS:
            return None
        after = pool_steps(since)
        if self._baseline is None:
            self._baseline = after
            return None
        rise = Rise(self._source, self._baseline, after)
        if not rise.exceeds(0, 1):
            self._baseline = pool_steps([self._baseline, after])
            if self._is_baseline_trusted:
                self._clear_suspicion(after.last)
            return None
        label = rise.label(SLOW_RISE_ERRORS)
        if label == "confirmed":
            self._baseline = after
            self._clear_suspicion(after.last)
        elif self._baseline.audit.count < FEWEST_AUDITS:
            self._baseline = pool_steps([self._baseline, after])
        elif label == "suspect" and rise.exceeds(SLOW_RISE_SIZE, 4) and self._suspect_since is None:
            self._suspect_since = self._baseline.last + 1
            return Verdict(rise, "suspect", is_jump=False)
        return None

    def _clear_suspicion(self, version: int) -> None:
        if self._suspect_since is not None:
            self._past_suspects.append(range(self._suspect_since, version))
            self._suspect_since = None
            self._is_baseline_trusted = True


def _gain(old: Sample, new: Sample) -> float:
    """The rise of the mean, in deviations. The two samples weigh the same, however large each is."""
    spread = math.sqrt((old.std**2 + new.std**2) / 2 + (new.mean - old.mean) ** 2 / 4)
    return (new.mean - old.mean) / spread if spread > 1e-9 * abs(old.mean) else 0.0
