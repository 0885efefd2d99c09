"""The recent rows of metrics, and the ways in which detectors look at them."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any, TypeAlias

from freewheel.config.recipe import Recipe
from freewheel.monitoring.health.reward_drops import Rewards
from freewheel.monitoring.health.reward_history import RewardHistory

Row: TypeAlias = dict[str, Any]

CONDITIONS_CHANGED = "health/conditions_changed"
CHANGED = "health/changed/"
"""The prefix of the metric that marks a scope's first row since a change that can alter its scores."""
CURRICULUM = "train/curriculum"
SELF_PLAY = "self_play"
REMEMBERED_STEPS = 100
REMEMBERED_EVALUATIONS = 20
BASELINE_STEPS = 30
GAP_STEPS = 3
"""The baseline ends so many steps back, so that the first steps of a change aren't taken for normal."""
FEWEST_STEPS = 5
SCALE_STEPS = 20
RELEARNING_STEPS = 10
"""After a change, a source's new level rests on too few steps for about so long."""


def scope_of(metric: str) -> str:
    """`source/<name>`, `eval/<name>`, or else the first part of its name, such as `train`."""
    parts = metric.split("/")
    return "/".join(parts[:2]) if parts[0] in ("source", "eval") else parts[0]


def changed_scopes(row: Row, scopes: Iterable[str]) -> list[str]:
    """Those of `scopes` whose earlier scores can't be compared with this row's and later ones."""
    named = {key.removeprefix(CHANGED) for key in row if key.startswith(CHANGED)}
    # Rows of format 1 may say only that something has changed.
    return [scope for scope in scopes if scope in named or (CONDITIONS_CHANGED in row and not named)]


def rewards_of(row: Row, scope: str, metric: str = "reward") -> Rewards:
    key = f"{scope}/{metric}"
    count = row.get(f"{scope}/scored") or row.get(f"{scope}/episodes") or 1
    return Rewards(
        row["step"], count, row[key], row.get(f"{key}_std", 0.0) ** 2, row.get(f"{key}_error", 0.0)
    )


def is_trustworthy(row: Row, evaluation: str) -> bool:
    """The few survivors of an evaluation that mostly failed say little about the policy."""
    return bool(4 * row.get(f"eval/{evaluation}/failed", 0) <= row.get(f"eval/{evaluation}/episodes", 1))


@dataclass(frozen=True)
class Shift:
    """A metric's last few values, and those that it had before."""

    before: list[float]
    after: list[float]

    @property
    def usual(self) -> float:
        return median(self.before)

    @property
    def now(self) -> float:
        return fmean(self.after)

    def quantile(self, share: float) -> float:
        return sorted(self.before)[round(share * (len(self.before) - 1))]

    def __str__(self) -> str:
        return f"from {self.usual:.3g} to {self.now:.3g}"


class History:
    """All that the detectors read. It forgets what a rollback undid, or a change made incomparable."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.sources = [source.name for source in recipe.source]
        self.greedy = {
            evaluation.name: evaluation.source
            for evaluation in recipe.eval
            if evaluation.source and not evaluation.temperature
        }
        """The source of each evaluation that is greedy."""
        self.steps: deque[Row] = deque(maxlen=REMEMBERED_STEPS)
        self.evaluations: dict[str, deque[Row]] = {
            evaluation.name: deque(maxlen=REMEMBERED_EVALUATIONS) for evaluation in recipe.eval
        }
        self.rewards_by_source = {name: RewardHistory(recipe.rollout.group_size) for name in self.sources}
        self.former_rewards: dict[str, RewardHistory] = {}
        """The reward histories from before a change, which are continued while the new level is learned."""
        self.self_play: set[str] = set()
        """The sources that make tasks for others, or get such tasks."""
        self.reward_scale = 0.0
        """The scale of the reward: twice the largest deviation that most of 20 steps had.

        That is 1 for a reward of 0 or 1, and outlying episodes don't move it.
        """
        self.scopes = [
            "train",
            *(f"source/{name}" for name in self.sources),
            *(f"eval/{name}" for name in self.evaluations),
        ]
        self._first_steps = dict.fromkeys(self.scopes, 0)
        """From these on, the rows of each scope can be compared with each other."""

    def add_step(self, row: Row) -> None:
        self.steps.append(row)
        deviations = self.values("train/reward_std")[-SCALE_STEPS:]
        if len(deviations) >= FEWEST_STEPS:
            self.reward_scale = max(self.reward_scale, 2 * median(deviations))
        for source, reward_history in self.rewards_by_source.items():
            scope = f"source/{source}"
            if f"{scope}/{SELF_PLAY}" in row:
                self.self_play.add(source)
            has_curriculum = self._recipe.curriculum.enabled or CURRICULUM in row
            reward_history.is_adaptive = has_curriculum or source in self.self_play
            if row["step"] > self._first_steps[scope] + RELEARNING_STEPS:
                self.former_rewards.pop(source, None)
            if f"{scope}/reward" not in row:
                continue
            rewards = rewards_of(row, scope)
            clipped = rewards_of(row, scope, "reward_clipped") if f"{scope}/reward_clipped" in row else None
            if row["step"] >= self._first_steps[scope]:
                reward_history.add(rewards, clipped)
            if source in self.former_rewards:
                self.former_rewards[source].add(rewards, clipped)

    def forget(self, scope: str, step: int) -> None:
        """From this step on, the scope's scores can't be compared with its earlier ones."""
        kind, _, name = scope.partition("/")
        if kind == "eval":
            self.evaluations[name].clear()
            return
        # What was in the buffer at the change comes first.
        self._first_steps[scope] = step + self._recipe.schedule.staleness_bound + 1
        if kind == "source":
            self.former_rewards[name] = self.rewards_by_source[name]
            self.rewards_by_source[name] = RewardHistory(self._recipe.rollout.group_size)
        else:
            self.reward_scale = 0.0

    def rewind(self, version: int) -> None:
        # The starting weights sampled the first steps. They are the level to which step 0 returns.
        step = max(version, GAP_STEPS)
        self.former_rewards.clear()
        for reward_history in self.rewards_by_source.values():
            reward_history.rewind(step)
        while self.steps and self.steps[-1]["step"] > step:
            self.steps.pop()
        for rows in self.evaluations.values():
            while rows and rows[-1]["step"] > version:
                rows.pop()

    def rows(self, key: str) -> list[Row]:
        """The rows that have this metric, since the last change that can alter it."""
        scope = scope_of(key)
        if scope.startswith("eval/"):
            return [row for row in self.evaluations[scope.removeprefix("eval/")] if key in row]
        first = 0 if key.endswith("_kl") else self._first_steps.get(scope, 0)  # no reward enters a KL
        return [row for row in self.steps if key in row and row["step"] >= first]

    def values(self, key: str) -> list[float]:
        return [row[key] for row in self.rows(key)]

    def shift(self, key: str, recent: int, steps_ago: int = 0) -> Shift | None:
        """None if the last step has no such metric, or too few before it have."""
        last = self.steps[-1]["step"] - steps_ago if self.steps else 0
        rows = [row for row in self.rows(key) if row["step"] <= last]
        if not rows or rows[-1]["step"] != last:
            return None
        values = [row[key] for row in rows]
        before = values[: -recent - GAP_STEPS][-BASELINE_STEPS:]
        return Shift(before, values[-recent:]) if len(before) >= FEWEST_STEPS else None

    def total(self, keys: list[str], start: int, end: int | None = None) -> float:
        """The sum of some metrics over a slice of the steps."""
        return sum(row.get(key, 0) for row in list(self.steps)[start:end] for key in keys)
