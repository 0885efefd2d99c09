"""Tells a time-out that the policy caused from one that an outage caused.

A policy's time-outs are scattered among episodes that work. An outage fails episodes that ran at the same
time. Episodes are compared in the order in which they started, since nothing that the policy does changes it.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice, pairwise, takewhile
from statistics import median
from typing import Literal

NEIGHBOURS = 16
"""How many episodes of other groups are looked at on each side."""
USUAL_EPISODES = 2048
"""The usual share of failures is taken over so many earlier episodes."""
BLOCK = 32
MAX_USUAL_SHARE = 0.5
"""So that a long outage never comes to look usual."""
ABRUPT_RISE = 0.25
"""Of the share of failures, within two blocks. Training doesn't move a policy so fast."""
RISE_OVER = 0.15
"""The share of failures under which such a rise has ended."""
SIGNIFICANCE = 0.01
FORGIVEN = 3
REMEMBERED = 2**16


@dataclass(eq=False, slots=True)
class Outcome:
    position: int
    group: int
    state: Literal["running", "scored", "failed", "neither"] = "running"
    reward: float = 0.0
    tools: tuple[str, ...] = ()
    """Those that it called."""
    is_in_rise: bool = False
    """Whether it started during an abrupt rise in failures. Kept, as a rise can outlast USUAL_EPISODES."""


class OutcomeHistory:
    """How one source's latest episodes ended."""

    def __init__(self, group_size: int) -> None:
        self._reach = NEIGHBOURS + group_size
        self._attempts: dict[int, Outcome] = {}
        self._started = 0
        self._lowest = 0.0
        self._usual: dict[str | None, float] = {}
        """The latest usual share of failures: of each tool's callers, and for None of all episodes."""
        self._lone: deque[int] = deque(maxlen=FORGIVEN)

    def start(self, group: int) -> Outcome:
        attempt = Outcome(self._started, group)
        self._attempts[attempt.position] = attempt
        self._attempts.pop(attempt.position - REMEMBERED, None)
        self._started += 1
        return attempt

    def can_judge(self, attempt: Outcome) -> bool:
        """Whether the episodes around it have ended. An outage's first victim looks alone until then."""
        return all(each.state != "running" for each in self._around(attempt))

    def lowest_reward(self, attempt: Outcome) -> float:
        """0, or the lowest reward of the episodes around it if that is less."""
        rewards = [each.reward for each in self._around(attempt) if each.state == "scored"]
        if rewards:
            self._lowest = min(0.0, *rewards)
        return self._lowest

    def is_in_outage(self, attempt: Outcome, tool: str | None) -> bool:
        """`tool` is the one that timed out, if any did."""
        siblings = {each.state for each in self._around(attempt) if each.group == attempt.group}
        if "failed" in siblings and "scored" not in siblings:
            return True
        # Time-outs gather on hard tasks, so its own group says nothing about an outage.
        before = _ended(self._before(attempt, USUAL_EPISODES), attempt.group)
        # Time-outs end last, so past an episode that still runs there seem to be fewer than there are.
        settled = takewhile(lambda each: each.state != "running", self._after(attempt, USUAL_EPISODES))
        after = _ended(settled, attempt.group)
        if "scored" not in siblings and all(each.state != "scored" for each in chain(before, after)):
            return True
        # A tool that has never worked did not go down. One that has is judged by its callers alone.
        if any(tool in each.tools and each.state == "scored" for each in chain(before, after)):
            before = [each for each in before if tool in each.tools]
            after = [each for each in after if tool in each.tools]
        else:
            tool = None
        blocks = _blocks([*reversed(before), *after])
        ordinary = _without_rises(blocks)
        if len(ordinary) >= min(2, len(blocks)):
            self._usual[tool] = _usual_share(ordinary)
        usual = self._usual.get(tool) or _usual_share(blocks)
        sides = [before[:NEIGHBOURS], after[:NEIGHBOURS]]
        both = sorted(chain(*sides), key=lambda each: abs(each.position - attempt.position))
        return any(_fail_unusually(nearest, usual) for nearest in (*sides, both))

    def recurs(self, attempt: Outcome) -> bool:
        """Note a time-out that stands alone, and say whether others have lately.

        An outage can have a lone victim at either end, so a few such time-outs prove nothing.
        """
        recent = sum(abs(attempt.position - each) <= USUAL_EPISODES for each in self._lone)
        self._lone.append(attempt.position)
        return recent == FORGIVEN

    def _around(self, attempt: Outcome) -> Iterator[Outcome]:
        return chain(self._after(attempt, self._reach), self._before(attempt, self._reach))

    def _before(self, attempt: Outcome, count: int) -> Iterator[Outcome]:
        """Nearest first, as in `_after`."""
        return self._at(range(attempt.position - 1, -1, -1), count)

    def _after(self, attempt: Outcome, count: int) -> Iterator[Outcome]:
        return self._at(range(attempt.position + 1, self._started), count)

    def _at(self, positions: range, count: int) -> Iterator[Outcome]:
        return (self._attempts[each] for each in islice(positions, count) if each in self._attempts)


def _ended(attempts: Iterable[Outcome], but_group: int) -> list[Outcome]:
    return [each for each in attempts if each.group != but_group and each.state in ("scored", "failed")]


def _blocks(attempts: Sequence[Outcome]) -> list[Sequence[Outcome]]:
    count = max(1, len(attempts) // BLOCK)
    bounds = [len(attempts) * index // count for index in range(count + 1)]
    return [attempts[start:end] for start, end in pairwise(bounds)]


def _without_rises(blocks: Sequence[Sequence[Outcome]]) -> list[Sequence[Outcome]]:
    """Mark and leave out each stretch from an abrupt rise in failures until they are rare again."""
    ordinary: list[Sequence[Outcome]] = []
    is_risen = False
    for index, block in enumerate(blocks):
        ahead = blocks[index : index + 2]
        share = _failed_share(ahead)
        if share < RISE_OVER:
            is_risen = False
        elif all(each.is_in_rise for each in block):
            is_risen = True
        elif not is_risen and len(ordinary) >= 2 and len(ahead) == 2:
            earlier = _failed_share(ordinary[-4:])
            is_risen = share >= max(earlier + ABRUPT_RISE, 8 * earlier)
        if is_risen:
            for each in block:
                each.is_in_rise = True
        else:
            ordinary.append(block)
    return ordinary


def _failed_share(blocks: Sequence[Sequence[Outcome]]) -> float:
    return sum(each.state == "failed" for each in chain(*blocks)) / max(1, sum(map(len, blocks)))


def _usual_share(blocks: Sequence[Sequence[Outcome]]) -> float:
    """Of failures. Blocks with far more than the median block are outages themselves, and are left out."""
    failures = [sum(each.state == "failed" for each in block) for block in blocks]
    most = 2 * median(failures) + 2
    usual = [(failed, len(block)) for failed, block in zip(failures, blocks, strict=True) if failed <= most]
    # Laplace's rule: a short history is no proof that failures never happen.
    share = (sum(failed for failed, _ in usual) + 1) / (sum(count for _, count in usual) + 2)
    return min(share, MAX_USUAL_SHARE)


def _fail_unusually(nearest: Sequence[Outcome], usual: float) -> bool:
    """Whether the nearest so many hold more failures than chance would give."""
    failures = accumulate(int(each.state == "failed") for each in nearest)
    return any(
        _chance_of_at_least(failed, count, usual) < SIGNIFICANCE
        for count, failed in enumerate(failures, start=1)
    )


def _chance_of_at_least(failed: int, count: int, share: float) -> float:
    return sum(
        math.comb(count, each) * share**each * (1 - share) ** (count - each)
        for each in range(failed, count + 1)
    )
