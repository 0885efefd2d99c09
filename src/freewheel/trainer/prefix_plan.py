"""Decides which prefixes outlive a micro-batch, so that later micro-batches needn't compute them again.

The prefixes that are kept at any moment are consecutive chunks of one sequence. So however large the tree,
memory holds no more than one micro-batch and one path.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from freewheel.records import SequenceId, Trace
from freewheel.trainer.prefixes import in_prefix_order, input_length, shared_length

PASSES_PER_BUDGET = 16
"""A chunk takes a pass of its own, so it is kept only if that saves the budget divided by this."""


@dataclass(frozen=True)
class PrefixPlan:
    """Which chunks one micro-batch reads, adds and frees. A chunk is given by the position where it ends."""

    inherited: list[int]
    """The chunks that earlier micro-batches left."""
    retained: int
    """How many of those, from the first, later micro-batches need too."""
    added: list[int]
    """The chunks to compute before this micro-batch. They follow the retained ones, along `last`."""
    last: SequenceId
    tokens_in_inherited: dict[SequenceId, int]
    """For each sequence, how many of its tokens the inherited chunks hold."""
    tokens_in_kept: dict[SequenceId, int]
    """For each sequence, how many of its tokens the retained and the added chunks hold."""


class _SortedMicroBatch:
    """A micro-batch in prefix order, in which only neighbours need to be compared."""

    def __init__(self, traces: Mapping[SequenceId, Trace]) -> None:
        ordered = list(in_prefix_order(traces))
        self.sequence_ids = [sequence_id for sequence_id, _, _ in ordered]
        self.overlaps = [shared for _, _, shared in ordered[1:]]
        """How many tokens each pair of neighbours shares."""
        self.first = traces[self.sequence_ids[0]]
        self.last = traces[self.sequence_ids[-1]]


def plan_prefixes(micro_batches: Sequence[Mapping[SequenceId, Trace]], budget: int) -> list[PrefixPlan]:
    """None of the micro-batches may be empty. They share most if they come in prefix order."""
    if not micro_batches:
        return []
    batches = [_SortedMicroBatch(traces) for traces in micro_batches]
    shared_with_next = [_reusable_length(batch.last, after.first) for batch, after in pairwise(batches)]
    shared_with_next.append(0)
    # The prefix that all of a micro-batch's sequences share with each other and with the next one.
    shared_throughout = [
        min([length, *batch.overlaps]) for length, batch in zip(shared_with_next, batches, strict=True)
    ]
    later_uses = _later_uses(shared_with_next, shared_throughout)
    min_saving = max(1, budget // PASSES_PER_BUDGET)
    plans = []
    inherited: list[int] = []
    for batch, throughout, uses in zip(batches, shared_throughout, later_uses, strict=True):
        retained = [end for end in inherited if end <= throughout]
        added = _choose_chunks(max(retained, default=0), uses, min_saving)
        kept = retained + added
        from_first = accumulate(batch.overlaps, min, initial=max(inherited, default=0))
        from_last = accumulate(reversed(batch.overlaps), min, initial=max(kept, default=0))
        plan = PrefixPlan(
            inherited=inherited,
            retained=len(retained),
            added=added,
            last=batch.sequence_ids[-1],
            tokens_in_inherited=dict(zip(batch.sequence_ids, from_first, strict=True)),
            tokens_in_kept=dict(zip(reversed(batch.sequence_ids), from_last, strict=True)),
        )
        plans.append(plan)
        inherited = kept
    return plans


def branch_lengths(plans: Sequence[PrefixPlan], start: int, end: int) -> set[int]:
    """The lengths at which sequences branch off a chunk that the first of `plans` adds."""
    lengths = {end}
    for plan in plans:
        lengths.update(plan.tokens_in_inherited.values())
        lengths.update(plan.tokens_in_kept.values())
        if end not in plan.inherited[: plan.retained] + plan.added:
            break
    return {length for length in lengths if start < length <= end}


def _reusable_length(first: Trace, second: Trace) -> int:
    # Each micro-batch keeps a token of its own, since every rank's pass must run the model.
    longest = min(input_length(first), input_length(second)) - 1
    return min(shared_length(first, second), longest)


def _later_uses(shared_with_next: list[int], shared_throughout: list[int]) -> list[Counter[int]]:
    """For each micro-batch: how many later ones begin with exactly so many tokens of its last sequence."""
    result: list[Counter[int]] = []
    next_uses: Counter[int] = Counter()
    for index in reversed(range(len(shared_with_next))):
        uses = Counter([shared_with_next[index]])
        for length, count in next_uses.items():
            uses[min(length, shared_with_next[index], shared_throughout[index + 1])] += count
        result.append(uses)
        next_uses = uses
    return result[::-1]


def _choose_chunks(start: int, uses: Counter[int], min_saving: int) -> list[int]:
    ends = []
    readers = uses.total()
    for length in sorted(uses):
        if (length - start) * readers >= min_saving:
            ends.append(length)
            start = length
        readers -= uses[length]
    return ends
