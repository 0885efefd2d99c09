"""Which checkpoint is the best, which one a rollback returns to, and so which ones to keep."""

import math
from bisect import bisect
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean

from freewheel.config.recipe import Recipe
from freewheel.monitoring.health.history import REMEMBERED_STEPS, Row, changed_scopes, scope_of
from freewheel.monitoring.health.monitor import ROLLED_BACK, HealthMonitor

SMOOTHED_STEPS = 5
FEWEST_EPISODES = 8
"""An evaluation of fewer can't show that one version is better than another."""


@dataclass(frozen=True)
class Score:
    """A version's value of the ranking metric, with its uncertainty."""

    value: float
    below: float = 0.0
    above: float = 0.0
    """How much lower or higher it must be taken to be, when it is compared with another."""

    def beats(self, other: "Score") -> bool:
        """By more than chance."""
        return self.value - other.value > math.hypot(self.below, other.above)


class Ranking:
    """The versions' scores by one metric."""

    def __init__(self, metric: str) -> None:
        self.metric = metric
        self.scope = scope_of(metric)
        self._is_evaluation = metric.startswith("eval/")
        self._recent: deque[Row] = deque(maxlen=SMOOTHED_STEPS)
        self._changes: list[int] = []
        self.scores: dict[int, Score] = {}

    def observe(self, row: Row) -> None:
        if changed_scopes(row, [self.scope]):
            self._changes.append(row["step"])
            self._recent.clear()
        if ROLLED_BACK in row:
            self._recent.clear()
        elif self.metric in row and not self._is_evaluation:
            self._recent.append(row)
            errors = [recent.get(f"{self.metric}_error", 0.0) for recent in self._recent]
            reach = 3 * math.hypot(*errors) / len(errors)
            self.scores[row["step"]] = Score(
                fmean(recent[self.metric] for recent in self._recent), reach, reach
            )
        elif self.metric in row:
            value = row[self.metric]
            above = row.get(f"{self.metric}_high", value) - value
            if row.get(f"{self.scope}/episodes", FEWEST_EPISODES) < FEWEST_EPISODES:
                above = math.inf
            self.scores[row["step"]] = Score(value - max(0, value) * self._share_left_out(row), above=above)

    def _share_left_out(self, row: Row) -> float:
        """An evaluation of format 1, which had no such ending, left its failed episodes out of its means."""
        failed = row.get(f"{self.scope}/failed", 0)
        if not failed or f"{self.scope}/ending/timeout" in row:
            return 0.0
        return float(failed / (failed + row[f"{self.scope}/episodes"]))

    def period(self, step: int) -> int:
        """Only scores of one period can be compared. Each change of the reward or the tasks begins one."""
        return bisect(self._changes, step)

    def best_of_each_period(self, steps: Iterable[int]) -> list[int]:
        """In order. Of equals, the newest."""
        scored = sorted(step for step in steps if step in self.scores)
        return [
            max(period, key=lambda step: (self.scores[step].value, step))
            for _, period in groupby(scored, self.period)
        ]


class Retention:
    """Combines the ranking with the health of each version, to say which checkpoints matter."""

    def __init__(self, monitor: HealthMonitor, recipe: Recipe) -> None:
        self._monitor = monitor
        self._recipe = recipe
        # The usual metric stands in for one that the run has never logged.
        self._rankings = [
            Ranking(metric) for metric in dict.fromkeys([recipe.best_metric, recipe.main_reward])
        ]

    @property
    def ranking(self) -> Ranking:
        return next((ranking for ranking in self._rankings if ranking.scores), self._rankings[0])

    def observe(self, row: Row) -> None:
        for ranking in self._rankings:
            ranking.observe(row)

    def is_trusted(self, step: int) -> bool:
        """Whether it is from no collapse, and not suspected of reward hacking."""
        return self._monitor.is_healthy(step) and not self._monitor.is_suspect(step)

    def is_usable(self, step: int) -> bool:
        """Whether a command may take it when no step is named."""
        return self.is_trusted(step) and not self._monitor.is_falling(step)

    def best(self, steps: Iterable[int]) -> int | None:
        """A score from before a change of reward or tasks is a last resort."""
        return max(self.ranking.best_of_each_period(filter(self.is_trusted, steps)), default=None)

    def last_healthy(self, steps: Iterable[int], through: int) -> int | None:
        return max(
            (step for step in steps if step <= max(0, through) and self._monitor.is_healthy(step)),
            default=None,
        )

    def rollback_target(self, steps: Iterable[int]) -> int | None:
        """The newest healthy checkpoint from before the collapse, else the oldest that is only in doubt."""
        collapse = self._monitor.collapse
        assert collapse is not None
        earlier = [step for step in steps if step <= max(collapse.last_good, collapse.first_bad - 1)]
        doubtful = min((step for step in earlier if step > collapse.last_good), default=None)
        return max(filter(self._monitor.is_healthy, earlier), default=doubtful)

    def is_scored(self, step: int) -> bool:
        """Whether it is the turn of the evaluation that ranks the checkpoints."""
        scope = self._rankings[0].scope
        return any(
            step % evaluation.every == 0
            for evaluation in self._recipe.eval
            if f"eval/{evaluation.name}" == scope
        )

    def recent(self, steps: Collection[int]) -> list[int]:
        """One that was written only for its evaluation doesn't count toward `checkpoint.keep`."""
        settings = self._recipe.checkpoint
        regular = [
            step
            for step in sorted(steps)
            if step % settings.every == 0 or step == self._recipe.run.steps or not self.is_scored(step)
        ]
        return sorted({*regular[-settings.keep :], *sorted(steps)[-1:]})

    def wanted(self, steps: Collection[int], *, is_over: bool) -> set[int]:
        """The checkpoints to keep, of those that exist. `is_over` says that the run has ended."""
        monitor = self._monitor
        ranking = self.ranking
        trusted = [step for step in steps if self.is_trusted(step)]
        kept: set[int | None] = {*self.recent(steps), *ranking.best_of_each_period(trusted)}
        kept.update(step for step in monitor.restored if step in steps)
        # An alarm can be wrong, and deleting can't be undone.
        kept.update(ranking.best_of_each_period(step for step in steps if not monitor.is_suspect(step)))
        if not is_over:  # the best may yet turn out to be collapsed or suspect
            decided = monitor.decided_through
            kept.update(ranking.best_of_each_period(step for step in trusted if step <= decided))
            kept.add(min((step for step in steps if step > decided), default=None))
        if steps and not self.is_usable(max(steps)):
            kept.add(max(filter(self.is_usable, steps), default=None))
        if monitor.collapse is not None:
            kept.add(self.rollback_target(steps))
        elif self._recipe.health.on_collapse != "warn" and not is_over:
            for version in monitor.fallbacks:
                kept.add(self.last_healthy(steps, version))
                # This one takes over as the last healthy one, once enough quiet steps have passed.
                kept.add(min((step for step in steps if step > version), default=None))
        horizon = max(steps, default=0) - REMEMBERED_STEPS
        for ranking in self._rankings:
            ranking.scores = {
                step: score for step, score in ranking.scores.items() if step in kept or step > horizon
            }
        return {step for step in kept if step is not None}
