"""Decides a step's minibatches and micro-batches ahead of time, so that they can be recorded."""

import heapq
import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import zip_longest

from freewheel.records import SequenceId, Trace
from freewheel.trainer.prefixes import in_prefix_order

IMBALANCE = 1.1
"""A group is split, at the cost of its shared prefix, only while a rank has over this times its share."""


def partition_minibatches(groups: Sequence[int], count: int, epochs: int, seed: int) -> list[list[int]]:
    """The episodes of each update. Groups stay whole, since their episodes share a prefix."""
    members: dict[int, list[int]] = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    deck, shuffler = list(members.values()), random.Random(seed)
    minibatches = []
    for _ in range(epochs):
        shuffler.shuffle(deck)
        minibatches += [
            sorted(index for group in deck[hand::count] for index in group) for hand in range(count)
        ]
    return [minibatch for minibatch in minibatches if minibatch]


def informative_episodes(groups: Sequence[int], rewards: Sequence[float]) -> Collection[int]:
    """The episodes whose group's rewards differ. A group advantage gives the others no gradient."""
    seen: dict[int, set[float]] = defaultdict(set)
    for group, reward in zip(groups, rewards, strict=True):
        seen[group].add(reward)
    return {index for index, group in enumerate(groups) if len(seen[group]) > 1}


def partition_micro_batches(
    traces: Sequence[Sequence[Trace]], episodes: Sequence[int], groups: Sequence[int], budget: int, ranks: int
) -> list[list[SequenceId]]:
    """Rounds of one micro-batch for each rank, laid end to end. Where a rank has run out, its is empty."""
    hands = _deal_groups(traces, episodes, groups, ranks) if ranks > 1 else [episodes]
    shares = (cut_micro_batches(traces, hand, budget) for hand in hands)
    return [names or [] for each in zip_longest(*shares) for names in each]


def _deal_groups(
    traces: Sequence[Sequence[Trace]], episodes: Sequence[int], groups: Sequence[int], ranks: int
) -> Sequence[Sequence[int]]:
    """Each rank's episodes. The largest group goes first, to the rank that has the fewest tokens."""

    def weigh(members: list[int]) -> tuple[int, list[int]]:
        ordered = list(in_prefix_order(_inputs(traces, members)))
        size = sum(len(tokens) - shared for _, tokens, shared in ordered)
        return size, list(dict.fromkeys(episode for (episode, _), _, _ in ordered))

    by_group = defaultdict(list)
    for episode in episodes:
        by_group[groups[episode]].append(episode)
    units = [*map(weigh, by_group.values())]
    while True:
        hands: list[tuple[int, int, list[int]]] = [(0, rank, []) for rank in range(ranks)]
        units.sort(reverse=True)
        for size, members in units:
            load, rank, hand = hands[0]
            heapq.heapreplace(hands, (load + size, rank, hand + members))
        heaviest, _, hand = max(hands)
        divisible = [unit for unit in units if len(unit[1]) > 1 and unit[1][0] in hand]
        if heaviest <= IMBALANCE * sum(size for size, _ in units) / ranks or not divisible:
            return [hand for _, _, hand in hands]
        units.remove(divisible[0])
        half = len(members := divisible[0][1]) // 2
        units += [weigh(members[:half]), weigh(members[half:])]


def _inputs(traces: Sequence[Sequence[Trace]], episodes: Iterable[int]) -> dict[SequenceId, Trace]:
    return {
        (episode, index): trace
        for episode in episodes
        for index, trace in enumerate(traces[episode])
        if trace.turn_ends
    }


def cut_micro_batches(
    traces: Sequence[Sequence[Trace]], episodes: Iterable[int], budget: int
) -> list[list[SequenceId]]:
    """Split the episodes' traces into packs that compute at most `budget` tokens. A longer one runs alone.

    What a pack shares with the one before is held and not computed again. It takes memory all the same, so
    it counts, but for no more than half of the budget.
    """
    micro_batches: list[list[SequenceId]] = []
    computed = 0
    for name, tokens, shared in in_prefix_order(_inputs(traces, episodes)):
        added = len(tokens) - shared
        computed += added
        if not micro_batches or (added and computed > budget):
            micro_batches.append([])
            computed = added + min(shared, budget // 2)
        micro_batches[-1].append(name)
    return micro_batches
