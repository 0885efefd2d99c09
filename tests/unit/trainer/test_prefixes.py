"""Prefix order, against a plain sort of whole sequences."""

import operator
import random
from itertools import takewhile

import pytest

from freewheel.trainer.prefixes import in_prefix_order

from support.traces import random_tree


@pytest.mark.parametrize("seed", range(30))
def test_traces_that_inherit_tokens_are_ordered_as_their_whole_inputs_are(seed):
    rng = random.Random(seed)
    traces = {}
    for episode in range(3):
        tree = random_tree(rng, 12, [3, 256, 257])  # the order of their bytes is not that of their values
        traces |= {(episode, index): trace for index, trace in enumerate(tree) if rng.random() < 0.8}
    inputs = {name: trace.tokens[: trace.turn_ends[-1] - 1] for name, trace in traces.items()}
    ordered = list(in_prefix_order(traces))
    assert sorted(sequence.id for sequence in ordered) == sorted(traces)
    assert [inputs[sequence.id] for sequence in ordered] == sorted(inputs.values(), key=bytes)
    previous = []
    for name, length, shared in ordered:
        tokens = list(inputs[name])
        assert (length, shared) == (len(tokens), sum(takewhile(bool, map(operator.eq, previous, tokens))))
        previous = tokens
