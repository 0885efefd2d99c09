"""The episodes that a simulation plays: a run's own, or ones made up from a few averages."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

MADE_UP_GROUPS = 256


@dataclass(frozen=True, slots=True)
class Play:
    """One episode. Its turns are taken to be alike."""

    turns: int
    sampled: float
    observed: float
    """Tokens that the environment added after the prompt."""
    tool_seconds: float
    reward: float


@dataclass(frozen=True)
class Sample:
    """One task's group."""

    prompt: float
    """Without the tokens that every prompt begins with."""
    plays: list[Play]
    distinct: float = 1.0
    """Of its tokens past the prompt, the share that is no sibling's prefix too."""


@dataclass(frozen=True)
class Workload:
    samples: list[Sample]
    preamble: float = 0.0

    @classmethod
    def of_episodes(cls, rows: Iterable[dict[str, Any]]) -> "Workload":
        groups = defaultdict(list)
        for row in rows:
            if row["reward"] is not None:
                groups[row["group"]].append(row)
        prompts = {group: _prompt(rows[0]) for group, rows in groups.items()}
        preamble = _shared(list(prompts.values()))
        return cls([_sample(rows, len(prompts[group]), preamble) for group, rows in groups.items()], preamble)

    @classmethod
    def made_up(
        cls,
        group_size: int,
        prompt: int,
        turns: int,
        turn: int,
        result: int,
        tool_seconds: float,
        spread: float,
    ) -> "Workload":
        """Lengths are log-normal about those means, with `spread` as the deviation of their logarithm."""
        chance = random.Random(0)

        def play() -> Play:
            factor, calls = chance.lognormvariate(-(spread**2) / 2, spread), turns - 1
            return Play(
                turns,
                max(turns, turns * turn * factor),
                calls * result,
                calls * tool_seconds,
                chance.random(),
            )

        return cls([Sample(prompt, [play() for _ in range(group_size)]) for _ in range(MADE_UP_GROUPS)])


def _prompt(row: dict[str, Any]) -> list[int]:
    first = row["traces"][0]
    return list(first["tokens"][: first["action_mask"].index(1)])


def _shared(sequences: Sequence[list[int]]) -> int:
    """The length of their common prefix."""
    first, last = min(sequences), max(sequences)
    return next(
        (place for place, (one, other) in enumerate(zip(first, last, strict=False)) if one != other),
        len(first),
    )


def _sample(rows: list[dict[str, Any]], prompt: int, preamble: int) -> Sample:
    plays = []
    for row in rows:
        sampled = sum(sum(trace["action_mask"]) for trace in row["traces"])
        observed = max(0, sum(len(trace["tokens"]) for trace in row["traces"]) - sampled - prompt)
        waited = sum(call["seconds"] for call in row["tool_calls"])
        plays.append(Play(len(row["turn_rewards"]), sampled, observed, waited, row["reward"]))
    ordered = sorted(trace["tokens"] for row in rows for trace in row["traces"])
    distinct = sum(map(len, ordered)) - sum(map(_shared, pairwise(ordered))) - prompt
    return Sample(
        prompt - preamble, plays, min(1.0, distinct / sum(each.sampled + each.observed for each in plays))
    )
