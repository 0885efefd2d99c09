import random

import pytest

from freewheel.trainer.packing import Pack
from freewheel.trainer.plan import cut_micro_batches, partition_micro_batches, partition_minibatches

from support.models import (
    branching_traces,
    random_tokens,
    trace_of,
)
from support.training import planned_step


def test_the_budget_counts_unique_tokens():
    prompt = random_tokens(90, 0)
    traces = [[trace_of(prompt, [token, 4, 5])] for token in range(10, 16)]
    assert [len(names) for names in cut_micro_batches(traces, range(6), 98)] == [4, 2]


def test_minibatches_keep_groups_whole_and_cover_each_epoch():
    minibatches = partition_minibatches([7, 7, 8, 8, 9, 9, 4, 4], count=2, epochs=2, seed=3)
    assert (
        sorted(minibatches[0] + minibatches[1]) == sorted(minibatches[2] + minibatches[3]) == list(range(8))
    )
    assert all(episode ^ 1 in minibatch for minibatch in minibatches for episode in minibatch)


def test_a_group_with_equal_rewards_gets_a_pass_only_for_a_critic():
    def trained(*overrides):
        (update,) = planned_step(branching_traces(), [1.0] * 5 + [0.0] * 3, *overrides).updates
        return sorted(episode for names in update for episode, _ in names)

    assert trained() == [4, 5, 6, 7]
    assert trained("algorithm.name=ppo") == list(range(8))


def test_tied_groups_get_a_pass_whenever_they_have_a_gradient():
    def trained(rewards, *overrides):
        record = planned_step(branching_traces(), rewards, *overrides)
        return len({episode for names in record.updates[0] for episode, _ in names})

    half = [1.0] * 5 + [0.0] * 3
    assert [
        trained(half, f"algorithm.{override}")
        for override in ("name=rloo", "name=reinforce++", "entropy_bonus=0.1")
    ] == [4, 8, 8]
    assert trained([1.0] * 8, "algorithm.name=reinforce++") == 0


@pytest.mark.parametrize("seed", range(20))
def test_ranks_get_equal_work_and_groups_stay_whole_when_they_can(seed):
    chance = random.Random(seed)
    ranks = chance.randint(2, 6)
    count = chance.choice([1, 3, 40])
    groups = [group for group in range(count) for _ in range(24 if count < 40 else 4)]
    traces = [
        [trace_of(random_tokens(30, group), random_tokens(chance.randint(20, 60), 1000 + episode))]
        for episode, group in enumerate(groups)
    ]
    micro_batches = partition_micro_batches(traces, range(len(traces)), groups, 400, ranks)
    assert sorted(name for names in micro_batches for name in names) == [
        (episode, 0) for episode in range(len(traces))
    ]
    loads = []
    groups_seen = 0
    for rank in range(ranks):
        share = [name for names in micro_batches[rank::ranks] for name in names]
        loads.append(len(Pack({name: traces[name[0]][0] for name in share}, "cpu").tokens_T))
        groups_seen += len({groups[episode] for episode, _ in share})
    assert max(loads) <= 1.12 * sum(loads) / ranks
    if count == 40:
        assert groups_seen == count
