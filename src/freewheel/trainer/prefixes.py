"""The order in which sequences share the most, and how much each shares."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from freewheel.model.attention.tree import common_length
from freewheel.records import PrefixPlace, SequenceId, Trace, TraceSummary

Keys: TypeAlias = NDArray[np.integer]
PROMPT_MARKS = [size << shift for shift in range(3, 24) for size in (2, 3)]
"""The lengths at which a prompt gets a checksum: 16, 24, 32, 48 and so on."""
MARKED_TURNS = 4
_CHECKSUM_BITS = 32


class OrderedSequence(NamedTuple):
    """A sequence's place in prefix order."""

    id: SequenceId
    length: int
    """Of the model's input."""
    shared: int
    """How many of those tokens it shares with the sequence before."""


def input_length(trace: Trace) -> int:
    """The model must read all the tokens before the last action, which predicts nothing."""
    return trace.turn_ends[-1] - 1


def model_input(trace: Trace, start: int = 0, end: int | None = None) -> NDArray[np.int32]:
    tokens = trace.tokens_between(start, input_length(trace) if end is None else end)
    return np.frombuffer(tokens, dtype=np.int32)


def route_rows(trace: Trace, start: int, end: int) -> NDArray[np.uint8]:
    """The bytes of each of these tokens' recorded routes."""
    return np.frombuffer(trace.routes_between(start, end), dtype=np.uint8).reshape(-1, trace.route_width)


def in_prefix_order(traces: Mapping[SequenceId, Trace]) -> Iterator[OrderedSequence]:
    """Sorted by the bytes of their inputs. What a trace inherits from another of them is not read again."""
    root = _Node(None, 0, np.empty(0, dtype=np.int32))
    ends: dict[int, _Node] = {}
    for sequence_id, trace in sorted(traces.items(), key=lambda item: item[1].inherited):
        parent_end = ends.get(id(trace.parent))
        node = parent_end.ancestor_ending_at(trace.inherited) if parent_end else root
        node = node.insert(_token_keys(trace, node.end))
        node.sequence_ids.append(sequence_id)
        ends[id(trace)] = node
    shared = 0
    unvisited = [root]
    while unvisited:
        node = unvisited.pop()
        shared = min(shared, node.start)
        for sequence_id in node.sequence_ids:
            yield OrderedSequence(sequence_id, node.end, shared)
            shared = node.end
        unvisited += [node.children[key] for key in sorted(node.children, reverse=True)]


def summarize(traces: Sequence[Trace]) -> list[TraceSummary]:
    """One episode's traces without their tokens, for `in_estimated_order`."""
    sampled = {(0, index): trace for index, trace in enumerate(traces) if trace.turn_ends}
    places = {}
    if sampled:
        ordered = list(in_prefix_order(sampled))
        common = min([ordered[0].length, *(sequence.shared for sequence in ordered[1:])])
        marks = _marks(next(iter(sampled.values())), common)
        for position, sequence in enumerate(ordered):
            places[sequence.id] = PrefixPlace(position, sequence.shared, marks)
    return [TraceSummary.of(trace, places.get((0, index))) for index, trace in enumerate(traces)]


def in_estimated_order(traces: Mapping[SequenceId, TraceSummary]) -> Iterator[OrderedSequence]:
    """As `in_prefix_order`, for all the sampled traces of some episodes. No share is overstated.

    It is exact within an episode. Two episodes share the tokens up to the last mark that they have in common.
    """
    episodes = defaultdict(list)
    for sequence_id, trace in traces.items():
        assert trace.place is not None
        episodes[trace.place.marks, sequence_id[0]].append((trace.place, sequence_id))
    previous: tuple[int, ...] = ()
    for (marks, _), sequences in sorted(episodes.items()):
        common = max((mark for mark, other in zip(marks, previous, strict=False) if mark == other), default=0)
        for place, sequence_id in sorted(sequences):
            shared = place.shared if place.position else common >> _CHECKSUM_BITS
            yield OrderedSequence(sequence_id, input_length(traces[sequence_id]), shared)
        previous = marks


def _marks(trace: Trace, common: int) -> tuple[int, ...]:
    """For some lengths up to `common`: the length, and in the low bits a checksum of so many tokens."""
    turns = zip(trace.turn_ends[:MARKED_TURNS], trace.turn_sizes, strict=False)
    turn_starts = [end - size for end, size in turns]
    lengths = [length for length in PROMPT_MARKS if length < turn_starts[0]] + turn_starts
    keys = _token_keys(trace)
    marks = []
    checksum = 0
    start = 0
    for end in [*(length for length in lengths if length < common), common]:
        checksum = zlib.crc32(keys[start:end].tobytes(), checksum)
        marks.append(end << _CHECKSUM_BITS | checksum)
        start = end
    return tuple(marks)


def shared_length(first: Trace, second: Trace) -> int:
    return common_length(_token_keys(first), _token_keys(second))


@dataclass(eq=False, slots=True)
class _Node:
    """A run of tokens in a radix tree, inside which no sequence ends or branches off."""

    parent: "_Node | None"
    start: int
    keys: Keys
    children: "dict[bytes, _Node]" = field(default_factory=dict)
    """By their first key."""
    sequence_ids: list[SequenceId] = field(default_factory=list)
    """The sequences that end where it does."""

    @property
    def end(self) -> int:
        return self.start + len(self.keys)

    def insert(self, keys: Keys) -> "_Node":
        """The node that ends with `keys`, which follow this one."""
        node = self
        while len(keys):
            child = node.children.get(keys[:1].tobytes())
            if child is None:
                return node._add_child(keys)
            shared = common_length(child.keys, keys)
            node = child.ancestor_ending_at(child.start + shared)
            keys = keys[shared:]
        return node

    def ancestor_ending_at(self, position: int) -> "_Node":
        """A node that goes past `position` is split. It keeps its end, so references to it stay right."""
        node = self
        while node.parent and node.start >= position:
            node = node.parent
        if node.end == position:
            return node
        assert node.parent is not None
        upper = node.parent._add_child(node.keys[: position - node.start])
        node.keys = node.keys[position - node.start :]
        node.start = position
        node.parent = upper
        upper.children[node.keys[:1].tobytes()] = node
        return upper

    def _add_child(self, keys: Keys) -> "_Node":
        child = _Node(self, self.end, keys)
        self.children[keys[:1].tobytes()] = child
        return child


def _token_keys(trace: Trace, start: int = 0) -> Keys:
    """What must be equal for a token to be shared: its id, or with routes a 64-bit hash of both."""
    tokens = model_input(trace, start)
    if not trace.route_width:
        return tokens
    rows = route_rows(trace, start, input_length(trace))
    hashes: NDArray[np.uint64] = np.einsum("tb,b->t", rows, _multipliers(rows.shape[1]), dtype=np.uint64)
    return hashes + tokens.astype(np.uint64)


@cache
def _multipliers(count: int) -> NDArray[np.uint64]:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)
