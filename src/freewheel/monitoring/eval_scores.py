"""Sums up an evaluation's episodes. Every task counts, so a failure never raises a score."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from freewheel.config.sections.rollout import EvalSettings
from freewheel.monitoring.batch_metrics import episode_metrics
from freewheel.records import Episode
from freewheel.rewards.solved import SolvedRule, SolvedUnclear, parts_of
from freewheel.rollout.breakdown import value_of

Z_95 = 1.96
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


def score(
    episodes: Sequence[Episode], settings: EvalSettings, lowest: float = 0.0, *, is_up: bool = False
) -> Scores:
    """An episode with no reward counts as 0, or as the lowest reward that is known if that is less.

    `lowest` is that of earlier evaluations, in which answers that now fail may have been scored.
    `is_up` says that the environment was seen to work, so there is a score however many episodes failed.
    """
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    lowest = min(0.0, lowest, *rewards)
    scores = Scores(count(episodes))
    errors = [episode.error for episode in episodes if episode.error]
    if not is_up and scores.metrics["failed"] > MAX_FAILED_SHARE * len(episodes):
        scores.failures = (
            f"{scores.metrics['failed']} of {len(episodes)} episodes of {settings.name} failed, "
            f"so it has no score. The first: {errors[0]}"
        )
        return scores
    if errors:
        scores.failures = (
            f"{len(errors)} of {len(episodes)} episodes of {settings.name} got no reward, "
            f"and count as {lowest:g}. "
        )
        if lowest == 0 and 0 not in rewards:
            scores.failures += (
                "No scored episode got so little, so if a wrong answer gets less than 0, the mean reward "
                "is too high. "
            )
        scores.failures += f"The first: {errors[0]}"
    # A part that is missing counts as 0, which would raise the mean of one that is negative when wrong.
    worst_parts = next((episode.reward_parts for episode in episodes if episode.reward == lowest < 0), {})
    counted = [
        replace(episode, reward=lowest, reward_parts=worst_parts) if episode.reward is None else episode
        for episode in episodes
    ]
    scores.metrics |= episode_metrics(counted) | _mean_reward(counted)
    try:
        scores.metrics |= _pass_rates(episodes, settings)
    except SolvedUnclear as question:
        scores.question = f"{settings.name} has no pass@k. {question}"
    scores.metrics |= _score_by(counted, settings.by)
    return scores


def count(episodes: Sequence[Episode]) -> dict[str, float]:
    failed = sum(episode.has_failed for episode in episodes)
    return {"episodes": len(episodes) - failed, "failed": failed}


def _mean_reward(episodes: Sequence[Episode]) -> dict[str, float]:
    by_task = defaultdict(list)
    for episode in episodes:
        by_task[episode.group].append(episode.reward or 0.0)
    means = [fmean(rewards) for rewards in by_task.values()]
    low, high = interval(means)
    return {"reward": fmean(means), "reward_low": low, "reward_high": high}


def _pass_rates(episodes: Sequence[Episode], settings: EvalSettings) -> dict[str, float]:
    rule = SolvedRule(settings)
    verdicts = rule.judge(map(parts_of, episodes))
    rule.check_verdicts()
    by_task = defaultdict(list)
    for episode, is_solved in zip(episodes, verdicts, strict=True):
        by_task[episode.group].append(is_solved)
    most = min(map(len, by_task.values()))
    ks = sorted({most, *(2**power for power in range(most.bit_length()))})
    rates = {}
    for k in ks:
        rates[f"pass@{k}"] = fmean(pass_at(k, solved) for solved in by_task.values())
    return rates


def _score_by(episodes: Sequence[Episode], columns: Sequence[str]) -> dict[str, float]:
    """The main scores for each value of each column, as `by/<column>/<value>/<score>`."""
    metrics: dict[str, float] = {}
    for column in columns:
        parts = defaultdict(list)
        for episode in episodes:
            parts[value_of(episode.task, column)].append(episode)
        for value in sorted(parts):
            scores = count(parts[value]) | _mean_reward(parts[value])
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
