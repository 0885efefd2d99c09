import random

import pytest

from freewheel.trainer.plan import cut_micro_batches
from freewheel.trainer.prefix_plan import plan_prefixes
from freewheel.trainer.prefixes import model_input

from support.models import (
    random_trees,
)


@pytest.mark.parametrize("seed", range(200))
def test_a_plan_holds_one_path_and_keeps_to_the_budget(seed):
    budget = random.Random(seed).choice([10, 30, 64, 100])
    traces = random_trees(seed)
    micro_batches = cut_micro_batches(traces, range(len(traces)), budget)
    selected = []
    for names in micro_batches:
        selected.append({name: traces[name[0]][0] for name in names})
    held = []
    for sequences, plan in zip(selected, plan_prefixes(selected, budget), strict=True):
        inputs = {name: model_input(trace).tolist() for name, trace in sequences.items()}
        assert max(plan.inherited, default=0) == len(held)
        kept = inputs[plan.last][: max(plan.inherited[: plan.retained] + plan.added, default=0)]
        fork = max(plan.inherited[: plan.retained], default=0)
        assert kept[:fork] == held[:fork]
        new = set()
        for name, tokens in inputs.items():
            assert tokens[: plan.tokens_in_inherited[name]] == held[: plan.tokens_in_inherited[name]]
            assert tokens[: plan.tokens_in_kept[name]] == kept[: plan.tokens_in_kept[name]]
            known = max(plan.tokens_in_inherited[name], plan.tokens_in_kept[name])
            new |= {tuple(tokens[: end + 1]) for end in range(known, len(tokens))}
        assert new
        assert len(new) + len(kept) + len(held) - fork <= budget + max(len(held), *map(len, inputs.values()))
        held = kept
    assert held == []
