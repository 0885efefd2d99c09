"""Sums up an evaluation's episodes. Every task counts, so a failure never raises a score."""

import math
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from statistics import fmean, stdev

from freewheel.config.sections.rollout import EvalSettings
from freewheel.monitoring.batch_metrics import audit_metrics, episode_means, reward_spread
from freewheel.records import Episode
from freewheel.rewards.solved import SolvedRule, SolvedUnclear, parts_of
from freewheel.rollout.breakdown import value_of

Z_95 = 1.96
EPISODES_AT_ONCE = 256
MAX_FAILED_SHARE = 0.5
"""Past this, a score would say more about the environment than about the model."""


@dataclass
class Scores:
    """One evaluation's metrics, and what the user should be told about them."""

    metrics: dict[str, float]
    """Only the counts, if too many episodes failed."""
    failures: str = ""
    """A sentence about the episodes that got no reward, if there are any."""
    question: str = ""
    """Why there is no pass@k."""


@dataclass
class _FirstPass:
    """What must be known of all the episodes before any of them can be counted."""

    lowest: float
    worst_parts: dict[str, float] = field(default_factory=dict)
    """A part that is missing counts as 0, which would raise the mean of one that is negative when wrong."""
    total: int = 0
    failed: int = 0
    errors: int = 0
    first_error: str = ""
    has_zero: bool = False

    def add(self, episode: Episode) -> None:
        self.total += 1
        self.failed += episode.has_failed
        self.errors += bool(episode.error)
        self.first_error = self.first_error or episode.error or ""
        if episode.reward is None:
            return
        self.has_zero |= episode.reward == 0
        if episode.reward < self.lowest or (episode.reward == self.lowest < 0 and not self.worst_parts):
            self.lowest = episode.reward
            self.worst_parts = episode.reward_parts

    def counted(self, episode: Episode) -> Episode:
        if episode.reward is not None:
            return episode
        return replace(episode, reward=self.lowest, reward_parts=self.worst_parts)

    def describe_errors(self, name: str) -> str:
        if not self.errors:
            return ""
        text = (
            f"{self.errors} of {self.total} episodes of {name} got no reward, and count as {self.lowest:g}. "
        )
        if self.lowest == 0 and not self.has_zero:
            text += (
                "No scored episode got so little, so if a wrong answer gets less than 0, the mean reward "
                "is too high. "
            )
        return f"{text}The first: {self.first_error}"


@dataclass(slots=True)
class _TaskScores:
    """All that is kept of one task's episodes."""

    values: tuple[str, ...]
    """In the columns of `eval.by`."""
    rewards: "array[float]" = field(default_factory=lambda: array("d"))
    failed: int = 0
    solved: int = 0


def score(
    episodes: Iterable[Episode], settings: EvalSettings, lowest: float = 0.0, *, is_up: bool = False
) -> Scores:
    """An episode with no reward counts as 0, or as the lowest reward that is known if that is less.

    `episodes` is read twice, and only their rewards are kept, so they may come from a store of any size.
    `lowest` is that of earlier evaluations, in which answers that now fail may have been scored.
    `is_up` says that the environment was seen to work, so there is a score however many episodes failed.
    """
    seen = _FirstPass(min(0.0, lowest))
    rule = SolvedRule(settings)
    for episode in episodes:
        seen.add(episode)
        rule.observe(parts_of(episode))
    scores = Scores({"episodes": seen.total - seen.failed, "failed": seen.failed})
    if not is_up and seen.failed > MAX_FAILED_SHARE * seen.total:
        scores.failures = (
            f"{seen.failed} of {seen.total} episodes of {settings.name} failed, "
            f"so it has no score. The first: {seen.first_error}"
        )
        return scores
    scores.failures = seen.describe_errors(settings.name)
    metrics, tasks = _second_pass(episodes, seen, rule, settings.by)
    scores.metrics |= metrics | reward_spread([task.rewards for task in tasks]) | _mean_reward(tasks)
    try:
        rule.judge(())
        rule.check_verdicts()
        scores.metrics |= _pass_rates(tasks)
    except SolvedUnclear as question:
        scores.question = f"{settings.name} has no pass@k. {question}"
    scores.metrics |= _score_by(tasks, settings.by)
    return scores


def count(episodes: Sequence[Episode]) -> dict[str, float]:
    failed = sum(episode.has_failed for episode in episodes)
    return {"episodes": len(episodes) - failed, "failed": failed}


def _second_pass(
    episodes: Iterable[Episode], seen: _FirstPass, rule: SolvedRule, columns: Sequence[str]
) -> tuple[dict[str, float], Collection[_TaskScores]]:
    tasks: dict[int, _TaskScores] = {}
    sums: dict[str, float] = defaultdict(float)
    audits = []
    failed_audits = 0
    left = map(seen.counted, episodes)
    for some in iter(lambda: list(islice(left, EPISODES_AT_ONCE)), []):
        for name, mean in episode_means(some).items():
            sums[name] += mean * len(some)
        for episode in some:
            if episode.group not in tasks:
                tasks[episode.group] = _TaskScores(tuple(value_of(episode.task, name) for name in columns))
            tasks[episode.group].rewards.append(episode.reward or 0.0)
            tasks[episode.group].failed += episode.has_failed
        audits += [episode.audit for episode in some if episode.audit is not None]
        failed_audits += sum(episode.audit_error is not None for episode in some)
        with suppress(SolvedUnclear):  # `score` asks the rule again, and reports this
            for episode, is_solved in zip(some, rule.judge(map(parts_of, some)), strict=True):
                tasks[episode.group].solved += is_solved
    means = {name: total / seen.total for name, total in sums.items()}
    return means | audit_metrics(audits, failed_audits), tasks.values()


def _mean_reward(tasks: Collection[_TaskScores]) -> dict[str, float]:
    means = [fmean(task.rewards) for task in tasks]
    low, high = interval(means)
    return {"reward": fmean(means), "reward_low": low, "reward_high": high}


def _pass_rates(tasks: Collection[_TaskScores]) -> dict[str, float]:
    most = min(len(task.rewards) for task in tasks)
    ks = sorted({most, *(2**power for power in range(most.bit_length()))})
    rates = {}
    for k in ks:
        rates[f"pass@{k}"] = fmean(pass_at(k, _verdicts(task)) for task in tasks)
    return rates


def _verdicts(task: _TaskScores) -> list[bool]:
    return [sample < task.solved for sample in range(len(task.rewards))]


def _score_by(tasks: Collection[_TaskScores], columns: Sequence[str]) -> dict[str, float]:
    """The main scores for each value of each column, as `by/<column>/<value>/<score>`."""
    metrics: dict[str, float] = {}
    for index, column in enumerate(columns):
        parts = defaultdict(list)
        for task in tasks:
            parts[task.values[index]].append(task)
        for value, part in sorted(parts.items()):
            failed = sum(task.failed for task in part)
            played = sum(len(task.rewards) for task in part)
            scores = {"episodes": played - failed, "failed": failed} | _mean_reward(part)
            metrics |= {f"by/{column}/{value}/{name}": number for name, number in scores.items()}
    return metrics


def pass_at(k: int, solved: Sequence[bool]) -> float:
    """The chance that at least one of k samples, drawn from these without replacement, is solved."""
    return 1 - math.comb(len(solved) - sum(solved), k) / math.comb(len(solved), k)


def interval(task_means: Sequence[float]) -> tuple[float, float]:
    """95% bounds on the mean over tasks: Wilson's if each task scored 0 or 1, else the normal ones."""
    tasks = len(task_means)
    mean = fmean(task_means)
    weight = Z_95**2 / tasks
    if set(task_means) <= {0.0, 1.0}:
        centre = (mean + weight / 2) / (1 + weight)
        reach = math.sqrt(weight * mean * (1 - mean) + weight**2 / 4) / (1 + weight)
        return max(0.0, centre - reach), min(1.0, centre + reach)
    normal = Z_95 * stdev(task_means) / math.sqrt(tasks) if tasks > 1 else 0.0
    # Scores that all agree don't rule out tasks that would score 0. This is Wilson's bound on their share.
    unseen = weight / (1 + weight) * abs(mean)
    reach = max(normal, unseen)
    return mean - reach, mean + reach
