"""Planning a step from summaries, against the tokens that they stand for."""

import pickle
import random

import pytest

from freewheel.records import Trace
from freewheel.trainer.plan import partition_micro_batches
from freewheel.trainer.prefixes import in_estimated_order, in_prefix_order, shared_length, summarize

from support.traces import random_tree


def by_id(episodes):
    return {(index, own): trace for index, traces in enumerate(episodes) for own, trace in enumerate(traces)}


def one_turn(prompt, reply):
    trace = Trace()
    trace.add_context(prompt)
    trace.add_turn(reply, [-1.0] * len(reply), [0] * len(reply))
    return [trace]


@pytest.mark.parametrize("seed", range(30))
def test_no_share_is_overstated_and_those_within_an_episode_are_exact(seed):
    chance = random.Random(seed)
    episodes = [random_tree(chance, chance.randint(1, 6), [1, 2]) for _ in range(12)]
    episodes += episodes[:2]
    traces = by_id(episodes)
    ordered = list(in_estimated_order(by_id(pickle.loads(pickle.dumps([*map(summarize, episodes)])))))
    assert {sequence.id: sequence.length for sequence in ordered} == {
        sequence.id: sequence.length for sequence in in_prefix_order(traces)
    }
    assert ordered[0].shared == 0
    for before, sequence in zip(ordered, ordered[1:], strict=False):  # noqa: RUF007
        shared = shared_length(traces[before.id], traces[sequence.id])
        assert sequence.shared == shared if before.id[0] == sequence.id[0] else sequence.shared <= shared


def test_a_groups_prompt_counts_whole_and_a_system_prompt_up_to_its_last_mark():
    system = list(range(100))
    episodes = [
        one_turn([*system, *[task] * 20], [reply, 7, 7]) for reply in (1, 2, 3) for task in (500, 600)
    ]
    ordered = list(in_estimated_order(by_id(map(summarize, episodes))))
    assert [sequence.shared for sequence in ordered] == [0, 120, 120, 96, 120, 120]


def test_a_batch_may_mix_summaries_and_whole_traces():
    episodes = [one_turn([5] * 50, [reply] * 11) for reply in range(4)]
    mixed = [episodes[0], *map(summarize, episodes[1:])]
    packs = partition_micro_batches(mixed, range(4), [0] * 4, budget=80, ranks=1)
    assert list(map(len, packs)) == [3, 1]
