"""Compares rises in a source's reward with its audit, a score that nothing is trained on."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from freewheel.monitoring.health.history import Row

Label: TypeAlias = Literal["confirmed", "suspect", "unaudited"]

JUMP_STEPS, PLATEAU_STEPS, LOOK_BACK_STEPS = 5, 10, 25
FEWEST_AUDITS = 10
# A rise, in deviations of an episode's reward. For a reward of 0 or 1, these are about 0.25 and 0.15.
JUMP_SIZE, CREEP_SIZE = 0.5, 0.3
# A slow rise is looked at on every step of a long run, so it takes more to be sure of it.
JUMP_ERRORS, CREEP_ERRORS = 2.5, 3.5
POLISH = 0.05
"""A rise by a smaller share of the reward, as from a length penalty on a solved task, is let be."""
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
        return math.sqrt(variance) if variance > 1e-12 * self.mean**2 else 0.0  # not rounding's


@dataclass(frozen=True)
class Stretch:
    first: int
    last: int
    reward: Sample
    audit: Sample

    @classmethod
    def of(cls, row: Row, source: str) -> "Stretch":
        def read(*names: str) -> list[float]:
            return [row.get(f"source/{source}/{name}", 0.0) for name in names]

        reward = Sample.of(*read("scored", "reward", "reward_std", "reward_error"))
        return cls(row["step"], row["step"], reward, Sample.of(*read("audited", "audit", "audit_std")))


def join(stretches: Iterable[Stretch]) -> Stretch:
    parts = list(stretches)
    reward, audit = (
        sum((each.reward for each in parts), Sample()),
        sum((each.audit for each in parts), Sample()),
    )
    return Stretch(parts[0].first, parts[-1].last, reward, audit)


@dataclass(frozen=True)
class Rise:
    """Each score is measured in its own deviation over both stretches, so their scales needn't agree."""

    source: str
    before: Stretch
    after: Stretch

    def exceeds(self, size: float, errors: float) -> bool:
        old, new = self.before.reward, self.after.reward
        error = math.sqrt(old.total_variance / old.count**2 + new.total_variance / new.count**2)
        least = max(errors * error, POLISH * abs(old.mean) if size else 0.0)
        return _gain(old, new) > size and new.mean - old.mean > least

    def label(self, errors: float) -> Label:
        """`errors` is how many standard errors it takes to be sure."""
        old, new = self.before.audit, self.after.audit
        if min(old.count, new.count) < FEWEST_AUDITS:
            return "unaudited"
        reward, audit = _gain(self.before.reward, self.after.reward), _gain(old, new)
        error = math.sqrt(1 / old.count + 1 / new.count)
        if audit > max(errors * error, reward / 3):
            return "confirmed"
        # Well short of what an honest rise would give, and not near it either.
        return "suspect" if audit < min(reward / 3, 0.8 * reward - errors * error) else "unaudited"


@dataclass(frozen=True)
class Verdict:
    rise: Rise
    label: Label
    is_jump: bool


class AuditMonitor:
    """Jumps are judged against the plateau before them, and slow rises against the last level that stood."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._recent: deque[Stretch] = deque(maxlen=LOOK_BACK_STEPS)
        self._deviations: deque[float] = deque(maxlen=2)
        self._jump: Rise | None = None
        self._jump_seen = self._last_jump = 0
        self._anchor: Stretch | None = None
        self._suspect_since: int | None = None
        self._is_anchor_sound = True
        self._past_suspects: list[range] = []

    def is_suspect(self, version: int) -> bool:
        is_open = self._suspect_since is not None and version >= self._suspect_since
        return is_open or any(version in stretch for stretch in self._past_suspects)

    @property
    def undecided_since(self) -> int | None:
        """The earliest version that may yet turn out to be suspect."""
        if self._anchor is None:
            return 1
        if not self._anchor.audit.count:
            return None
        plateau = self._jump.before if self._jump else self._recent[0] if self._recent else self._anchor
        return min(self._anchor.last, plateau.last) + 1

    def observe(self, row: Row) -> Verdict | None:
        if f"source/{self._source}/reward" not in row:
            return None
        stretch = Stretch.of(row, self._source)
        earlier = max(self._deviations, default=0.0)
        self._deviations.append(stretch.reward.std)
        if stretch.reward.std > OUTLYING_DEVIATION * earlier > 0:
            return None  # pooled with the others, one outlying reward would hide every rise
        self._recent.append(stretch)
        verdict = self._follow_jump(row["step"])
        return verdict or (None if self._jump else self._follow_creep())

    def conclude(self) -> Verdict | None:
        """Label a jump by what is known so far."""
        rise, self._jump = self._jump, None
        if rise is None:
            return None
        self._last_jump = rise.after.last
        if (label := rise.label(JUMP_ERRORS)) == "suspect":
            if self._suspect_since is not None:
                return None  # more of what has been reported
            self._anchor, self._suspect_since = rise.before, rise.before.last + 1
        return Verdict(rise, label, is_jump=True)

    def rewind(self, version: int, now: int) -> None:
        while self._recent and self._recent[-1].last > version:
            self._recent.pop()
        self._jump = None
        if self._suspect_since is not None and self._suspect_since > version:
            self._clear_suspicion(now)

    def start_afresh(self) -> None:
        """A suspect policy stays suspect under a new reward, until it makes a rise that is confirmed."""
        self._is_anchor_sound = self._suspect_since is None
        self._recent.clear()
        self._jump = self._anchor = None

    def _follow_jump(self, step: int) -> Verdict | None:
        recent = [each for each in self._recent if each.first > self._last_jump]
        if self._jump is not None:
            since = [each for each in recent if each.first >= self._jump.after.first][-PLATEAU_STEPS:]
            self._jump = Rise(self._source, self._jump.before, join(since))
        elif len(recent) >= 2 * JUMP_STEPS:
            rise = Rise(self._source, join(recent[:-JUMP_STEPS][:PLATEAU_STEPS]), join(recent[-JUMP_STEPS:]))
            self._jump, self._jump_seen = (rise, step) if rise.exceeds(JUMP_SIZE, 4) else (None, 0)
        if self._jump is None:
            return None
        may_learn_more = (
            self._jump.before.audit.count >= FEWEST_AUDITS and step < self._jump_seen + PATIENCE_STEPS
        )
        return None if self._jump.label(JUMP_ERRORS) == "unaudited" and may_learn_more else self.conclude()

    def _follow_creep(self) -> Verdict | None:
        since = [each for each in self._recent if self._anchor is None or each.first > self._anchor.last]
        if len(since) < PLATEAU_STEPS:
            return None
        after = join(since)
        if self._anchor is None:
            self._anchor = after
            return None
        rise = Rise(self._source, self._anchor, after)
        if not rise.exceeds(0, 1):
            self._anchor = join([self._anchor, after])
            if self._is_anchor_sound:
                self._clear_suspicion(after.last)
        elif (label := rise.label(CREEP_ERRORS)) == "confirmed":
            self._anchor = after
            self._clear_suspicion(after.last)
        elif self._anchor.audit.count < FEWEST_AUDITS:
            self._anchor = join([self._anchor, after])
        elif label == "suspect" and rise.exceeds(CREEP_SIZE, 4) and self._suspect_since is None:
            self._suspect_since = self._anchor.last + 1
            return Verdict(rise, "suspect", is_jump=False)
        return None

    def _clear_suspicion(self, version: int) -> None:
        if self._suspect_since is not None:
            self._past_suspects.append(range(self._suspect_since, version))
            self._suspect_since, self._is_anchor_sound = None, True


def _gain(old: Sample, new: Sample) -> float:
    # The stretches weigh the same, however long each is.
    spread = math.sqrt((old.std**2 + new.std**2) / 2 + (new.mean - old.mean) ** 2 / 4)
    return (new.mean - old.mean) / spread if spread > 1e-9 * abs(old.mean) else 0.0
