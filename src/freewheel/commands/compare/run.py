"""Pairs the tasks of two sides, and sums up how their rewards differ."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from urllib.parse import unquote

from freewheel.commands.compare.paired import paired_interval
from freewheel.commands.compare.prompts import PromptCheck, check_prompts
from freewheel.commands.compare.sides import Side, TaskSamples
from freewheel.config.sections.rollout import SamplingSettings
from freewheel.errors import InputError
from freewheel.records import PASSING_REWARD, Task, total_reward
from freewheel.redaction import Secrets
from freewheel.rollout.breakdown import check_columns, value_of
from freewheel.startup.score_conditions import SCORING_KEYS

COMPARED_SETTINGS = sorted({*SCORING_KEYS, *SamplingSettings.model_fields})


@dataclass(frozen=True)
class Difference:
    """B minus A, over some tasks. Each task counts once, with the mean of its episodes."""

    tasks: int
    a: float
    b: float
    difference: float
    low: float
    high: float
    won: int
    lost: int
    a_calls_a_tool: float
    b_calls_a_tool: float
    """The share of episodes that do."""


@dataclass(frozen=True)
class ChangedTask:
    """A task that was won or lost, with the episode of each side that shows that best."""

    task: str
    a: float
    b: float
    a_episode: int
    b_episode: int
    by: dict[str, str]
    """Its value in each column."""


@dataclass(frozen=True)
class Comparison:
    """All that the command and the dashboard show."""

    evaluation: str
    a: str
    b: str
    verdict: str
    overall: Difference
    by: dict[str, dict[str, Difference]]
    """For each column, and each of its values."""
    won: list[ChangedTask]
    lost: list[ChangedTask]
    """In both, the largest change comes first."""
    prompts: PromptCheck | None
    notes: list[str]


@dataclass(frozen=True, slots=True)
class _Pair:
    task: Task
    """With the columns of both sides."""
    samples_a: TaskSamples
    samples_b: TaskSamples
    a: float
    b: float

    @property
    def change(self) -> float:
        # Rounded first, or the same rewards in another order could differ in their last bit.
        return total_reward([self.b]) - total_reward([self.a])


def compare(a: Side, b: Side, columns: Sequence[str] | None = None) -> Comparison:
    """By default the columns are those of either side's `eval.by`."""
    for side in (a, b):
        if side.metrics and "reward" not in side.metrics:
            raise InputError(f"{side.label} has no score for {side.evaluation}: too many episodes failed.")
    lowest = min(0.0, a.lowest_reward, b.lowest_reward)
    pairs = list(_pairs(a, b, lowest))
    if not pairs:
        raise InputError(f"{a.label} and {b.label} have no task of {a.evaluation} in common.")
    if columns is None:
        named = dict.fromkeys([*a.settings.get("by", ()), *b.settings.get("by", ())])
        columns = [column for column in named if any(column in pair.task for pair in pairs)]
    check_columns(columns, [pair.task for pair in pairs])
    reward_range = max(PASSING_REWARD, *(max(pair.a, pair.b) for pair in pairs)) - lowest
    secrets = (
        a.reader.secrets().joined_with(b.reader.secrets()).including(a.quoted_secrets | b.quoted_secrets)
    )
    by: dict[str, dict[str, Difference]] = {}
    for column in columns:
        parts = defaultdict(list)
        for pair in pairs:
            parts[_shown_value(pair.task, column, secrets)].append(pair)
        by[column] = {value: _difference(parts[value], reward_range) for value in sorted(parts)}
    largest_first = sorted(pairs, key=lambda pair: -abs(pair.change))
    changed = [_changed(pair, lowest, columns, secrets) for pair in largest_first if pair.change]
    task_ids = [pair.task.id for pair in pairs]
    overall = _difference(pairs, reward_range)
    return Comparison(
        a.evaluation,
        a.label,
        b.label,
        _verdict(overall),
        overall,
        by,
        won=[task for task in changed if task.b > task.a],
        lost=[task for task in changed if task.b < task.a],
        prompts=check_prompts(a, b, task_ids, secrets) if a.is_served or b.is_served else None,
        notes=list(_notes(a, b, pairs, lowest)),
    )


def _pairs(a: Side, b: Side, lowest: float) -> Iterator[_Pair]:
    """Two files may both number their tasks from 0, so the columns that both have must agree too."""
    for id, first in a.tasks.items():
        second = b.tasks.get(id)
        if second and all(second.task.get(column, value) == value for column, value in first.task.items()):
            task = Task({**first.task, **second.task}, id)
            yield _Pair(task, first, second, first.mean_reward(lowest), second.mean_reward(lowest))


def _difference(pairs: Sequence[_Pair], reward_range: float) -> Difference:
    changes = [pair.change for pair in pairs]
    low, high = paired_interval(changes, reward_range)
    return Difference(
        len(pairs),
        a=fmean(pair.a for pair in pairs),
        b=fmean(pair.b for pair in pairs),
        difference=fmean(changes),
        low=low,
        high=high,
        won=sum(change > 0 for change in changes),
        lost=sum(change < 0 for change in changes),
        a_calls_a_tool=fmean(_calling_share(pair.samples_a) for pair in pairs),
        b_calls_a_tool=fmean(_calling_share(pair.samples_b) for pair in pairs),
    )


def _verdict(overall: Difference) -> str:
    if not overall.won and not overall.lost:
        return "No difference: every task has the same reward on both sides."
    if overall.low > 0:
        return "B is better than A."
    return "B is worse than A." if overall.high < 0 else "No clear difference: the interval includes 0."


def _calling_share(task: TaskSamples) -> float:
    return fmean(sample.calls_a_tool for sample in task.samples)


def _shown_value(task: Task, column: str, secrets: Secrets) -> str:
    return secrets.hide(unquote(value_of(task, column)))


def _changed(pair: _Pair, lowest: float, columns: Sequence[str], secrets: Secrets) -> ChangedTask:
    is_won = pair.change > 0
    a_episode = pair.samples_a.episode_id(min if is_won else max, lowest)
    b_episode = pair.samples_b.episode_id(max if is_won else min, lowest)
    values = {column: _shown_value(pair.task, column, secrets) for column in columns}
    return ChangedTask(secrets.hide(pair.task.id), pair.a, pair.b, a_episode, b_episode, values)


def _notes(a: Side, b: Side, pairs: Sequence[_Pair], lowest: float) -> Iterator[str]:
    """Whatever, other than the models, may account for a difference."""
    for side in (a, b):
        if not side.metrics:
            yield f"{side.label} has not finished, so its quicker episodes are over-represented."
        if len(side.tasks) > len(pairs):
            left_out = len(side.tasks) - len(pairs)
            yield f"Tasks of {side.label} that the other side lacks, or has with other content: {left_out}."
        unscored = 0
        for pair in pairs:
            unscored += sum(sample.reward is None for sample in side.tasks[pair.task.id].samples)
        if unscored:
            yield f"Episodes of {side.label} that got no reward, and count as {lowest:g}: {unscored}."
    aliases = a.reward_aliases | b.reward_aliases
    if len({aliases.get(version, version) for version in a.reward_versions | b.reward_versions}) > 1:
        yield "The environment's code, its options or its reward changed between the two."
    changed = [key for key in COMPARED_SETTINGS if a.settings.get(key) != b.settings.get(key)]
    if changed and a.settings and b.settings:
        yield f"They were played with different settings: {', '.join(changed)}."
