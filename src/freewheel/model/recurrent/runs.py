"""Cuts a pass's tokens into runs, inside which no sequence branches off and no state is wanted.

A token is named by its index among the pass's keys, as in a segment's path.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from freewheel.model.attention.tree import Segment

NO_TOKEN = -1
"""What comes before a sequence's first token. Its state is zero."""


@dataclass
class Run:
    """Consecutive tokens of one sequence, which a scan can take in one go from a single state."""

    rows: range
    """The rows of the forward pass that hold these tokens."""
    previous_token: int
    last_token: int
    depth: int = 0
    """How many runs of this pass come before it."""
    parent: int = 0
    """At depth 0 an index into `Runs.sources`, and below that one into `Runs.runs`."""


class Runs:
    """A pass's runs as a forest, so that each state is computed once and before those that need it."""

    def __init__(self, segments: Sequence[Segment], stops: Collection[int] = ()) -> None:
        """A run also ends at each token of `stops`, so that its state can be kept."""
        unordered = _cut(segments, {*stops, *map(previous_token, segments)})
        self.sources: list[int] = []
        """The tokens of earlier passes whose states this one starts from."""
        self.runs: list[Run] = []
        """Parents come before their children, in order of depth."""
        computed = {run.last_token for run in unordered}
        children: dict[int, list[Run]] = {}
        for run in unordered:
            children.setdefault(run.previous_token, []).append(run)
        earlier_tokens = [token for token in children if token not in computed]
        for token in earlier_tokens:
            for run in children.pop(token):
                run.parent = len(self.sources)
                self.runs.append(run)
            self.sources.append(token)
        for index, parent in enumerate(self.runs):  # the list grows as it is read
            for run in children.pop(parent.last_token, ()):
                run.parent = index
                run.depth = parent.depth + 1
                self.runs.append(run)


def previous_token(segment: Segment) -> int:
    return int(segment.path[-segment.queries - 1]) if len(segment.path) > segment.queries else NO_TOKEN


def _cut(segments: Sequence[Segment], stops: set[int]) -> list[Run]:
    tokens = np.concatenate([segment.path[-segment.queries :] for segment in segments])
    segment_ends = np.cumsum([segment.queries for segment in segments])
    is_last = np.isin(tokens, list(stops))
    is_last[segment_ends - 1] = True
    previous = np.roll(tokens, 1)
    previous[np.r_[0, segment_ends[:-1]]] = [*map(previous_token, segments)]
    runs = []
    start = 0
    for end in (np.flatnonzero(is_last) + 1).tolist():
        runs.append(Run(range(start, end), int(previous[start]), int(tokens[end - 1])))
        start = end
    return runs
