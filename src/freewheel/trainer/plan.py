"""Decides a step's minibatches and micro-batches ahead of time, so that they can be recorded."""

import heapq
import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple, cast

from freewheel.records import SequenceId, Trace, TraceSummary
from freewheel.trainer.prefixes import OrderedSequence, in_estimated_order, in_prefix_order, summarize

IMBALANCE = 1.1
"""A group is split, at the cost of its shared prefix, only while a rank has over this times its share."""


class _Bundle(NamedTuple):
    """Episodes that go to one rank together, since they share a prefix: a group, or a part of one."""

    tokens: int
    episodes: list[int]


class _RankLoad(NamedTuple):
    """What a rank has been given so far. These sort by load, and then by rank."""

    tokens: int
    rank: int
    episodes: list[int]


def partition_minibatches(groups: Sequence[int], count: int, epochs: int, seed: int) -> list[list[int]]:
    """The episodes of each update. Groups stay whole, since their episodes share a prefix."""
    episodes_by_group = _by_group(range(len(groups)), groups)
    shuffler = random.Random(seed)
    minibatches = []
    for _ in range(epochs):
        shuffler.shuffle(episodes_by_group)
        for index in range(count):
            minibatch = sorted(chain.from_iterable(episodes_by_group[index::count]))
            if minibatch:
                minibatches.append(minibatch)
    return minibatches


def informative_episodes(groups: Sequence[int], rewards: Sequence[float]) -> Collection[int]:
    """The episodes whose group's rewards differ. A group advantage gives the others no gradient."""
    distinct_rewards: dict[int, set[float]] = defaultdict(set)
    for group, reward in zip(groups, rewards, strict=True):
        distinct_rewards[group].add(reward)
    return {episode for episode, group in enumerate(groups) if len(distinct_rewards[group]) > 1}


def partition_micro_batches(
    traces: Sequence[Sequence[Trace]], episodes: Sequence[int], groups: Sequence[int], budget: int, ranks: int
) -> list[list[SequenceId]]:
    """Rounds of one micro-batch for each rank, end to end. A rank that has run out gets empty ones."""
    if any(map(_are_summaries, traces)):
        traces = [own if _are_summaries(own) else summarize(own) for own in traces]
    episodes_by_rank = _balance_ranks(traces, episodes, groups, ranks) if ranks > 1 else [episodes]
    shares = [cut_micro_batches(traces, rank_episodes, budget) for rank_episodes in episodes_by_rank]
    return [micro_batch or [] for micro_batch in chain.from_iterable(zip_longest(*shares))]


def cut_micro_batches(
    traces: Sequence[Sequence[Trace]], episodes: Iterable[int], budget: int
) -> list[list[SequenceId]]:
    """Split the episodes' traces into packs that compute at most `budget` tokens. A longer one runs alone.

    What a pack shares with the one before is cached and not computed again. It takes memory all the same, so
    it counts, but for no more than half of the budget.
    """
    micro_batches: list[list[SequenceId]] = []
    computed = 0
    for sequence_id, length, shared in _in_order(traces, episodes):
        added = length - shared
        computed += added
        if not micro_batches or (added and computed > budget):
            micro_batches.append([])
            computed = added + min(shared, budget // 2)
        micro_batches[-1].append(sequence_id)
    return micro_batches


def _by_group(episodes: Iterable[int], groups: Sequence[int]) -> list[list[int]]:
    members = defaultdict(list)
    for episode in episodes:
        members[groups[episode]].append(episode)
    return list(members.values())


def _balance_ranks(
    traces: Sequence[Sequence[Trace]], episodes: Sequence[int], groups: Sequence[int], ranks: int
) -> Sequence[Sequence[int]]:
    """Each rank's episodes. While the busiest rank has too much, its largest group is halved."""
    bundles = [_make_bundle(traces, members) for members in _by_group(episodes, groups)]
    while True:
        bundles.sort(reverse=True)
        loads = _assign_to_least_loaded(bundles, ranks)
        busiest = max(loads)
        limit = IMBALANCE * sum(bundle.tokens for bundle in bundles) / ranks
        divisible = [
            bundle
            for bundle in bundles
            if len(bundle.episodes) > 1 and bundle.episodes[0] in busiest.episodes
        ]
        if busiest.tokens <= limit or not divisible:
            return [load.episodes for load in loads]
        largest = divisible[0]
        half = len(largest.episodes) // 2
        bundles.remove(largest)
        bundles.append(_make_bundle(traces, largest.episodes[:half]))
        bundles.append(_make_bundle(traces, largest.episodes[half:]))


def _assign_to_least_loaded(bundles: Sequence[_Bundle], ranks: int) -> list[_RankLoad]:
    loads = [_RankLoad(0, rank, []) for rank in range(ranks)]
    for bundle in bundles:
        least = loads[0]
        grown = _RankLoad(least.tokens + bundle.tokens, least.rank, least.episodes + bundle.episodes)
        heapq.heapreplace(loads, grown)
    return loads


def _make_bundle(traces: Sequence[Sequence[Trace]], episodes: list[int]) -> _Bundle:
    """A bundle's episodes come in prefix order, so that each half of it shares as much as it can."""
    ordered = list(_in_order(traces, episodes))
    unique_tokens = sum(sequence.length - sequence.shared for sequence in ordered)
    ordered_episodes = dict.fromkeys(episode for (episode, _), _, _ in ordered)
    return _Bundle(unique_tokens, list(ordered_episodes))


def _are_summaries(traces: Iterable[Trace]) -> bool:
    return isinstance(next(iter(traces), None), TraceSummary)


def _in_order(traces: Sequence[Sequence[Trace]], episodes: Iterable[int]) -> Iterator[OrderedSequence]:
    """The episodes' traces that have actions. Either all of them are summaries, or none is."""
    sampled = {
        (episode, index): trace
        for episode in episodes
        for index, trace in enumerate(traces[episode])
        if trace.turn_ends
    }
    if _are_summaries(sampled.values()):
        return in_estimated_order(cast(dict[SequenceId, TraceSummary], sampled))
    return in_prefix_order(sampled)
