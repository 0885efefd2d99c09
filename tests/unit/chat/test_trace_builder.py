"""How a tree of turns becomes a tree of traces."""

import pickle
import random
from array import array

import pytest

from freewheel.chat.reply import Thinking
from freewheel.chat.trace_builder import SampledTokens, TraceBuilder, Turn, split_into_branches
from freewheel.store.blobs import pack_traces, unpack_traces

from support.chats import make_renderer


def sample(turn, tokens, routes):
    sampled = SampledTokens(tokens, [-1.0] * len(tokens), [7] * len(tokens), routes=routes)
    turn.set_sampled(sampled, Thinking.NO_BLOCK)
    return turn


def rendered(context, similar=None):
    return Turn.with_context(array("i", context), similar)


def write(branches):
    traces = []
    builder = TraceBuilder(make_renderer(), traces)
    for branch in branches:
        for turn in branch:
            builder.write_context(turn)
            builder.write_sampled(turn)
    return traces


def test_a_second_child_starts_a_trace_that_inherits_tokens_and_routes_and_trains_on_none_of_them():
    root = sample(rendered([1, 2]), [3, 4], b"abc")
    first = sample(root.followed_by([5]), [6], b"de")
    other_root = sample(rendered([8], first), [9], b"x")
    second = root.followed_by([10])
    assert (list(second.tokens()), second.shared, root.shared) == ([1, 2, 3, 4, 10], 3, 0)
    sample(second, [11, 12], b"fgh")

    traces = write(split_into_branches([root, other_root, first, second]))

    assert [list(trace.tokens) for trace in traces] == [[1, 2, 3, 4, 5, 6], [8, 9], [1, 2, 3, 4, 10, 11, 12]]
    assert [list(trace.action_mask) for trace in traces] == [
        [0, 0, 1, 1, 0, 1],
        [0, 1],
        [0, 0, 0, 0, 0, 1, 1],
    ]
    assert [trace.routes.tobytes() for trace in traces] == [b"abcde", b"x", b"abcfgh"]
    assert [trace.turn_ends for trace in traces] == [[4, 6], [2], [7]]
    assert [trace.inherited for trace in traces] == [0, 0, 3]


def routes_of(tokens, start):
    """Two bytes for each token but the last, which depend on its place."""
    return bytes(byte for position in range(start, len(tokens) - 1) for byte in (tokens[position], position))


def random_turns(rng):
    """Each turn, with all its tokens."""
    turns = {}
    for _ in range(30):
        earlier = rng.choice(list(turns)[-3:]) if turns else None
        new = rng.choices(range(2), k=rng.randint(1, 3))
        if earlier and rng.random() < 0.5:
            context = turns[earlier] + new
            turn = earlier.followed_by(new)
        else:
            context = turns[earlier][: rng.choice([None, -1, -4, -9])] if earlier else []
            context += new[: rng.randint(not context, 3)]
            turn = rendered(context, earlier)
        assert list(turn.tokens()) == context
        said = rng.choices(range(2), k=rng.randint(1, 3))
        turns[sample(turn, said, routes_of(context + said, turn.shared))] = context + said
        if rng.random() < 0.5:
            turn.cached_context = None
    return turns


@pytest.mark.parametrize("seed", range(40))
def test_every_action_keeps_its_context_and_routes_whichever_turns_are_written_in_whatever_order(seed):
    rng = random.Random(seed)
    turns = random_turns(rng)
    branches = split_into_branches(turn for turn in turns if rng.random() < 0.8)
    rng.shuffle(branches)
    written = write(branches)
    assert any(trace.inherited for trace in written)
    for traces in (written, unpack_traces(pack_traces(written)), pickle.loads(pickle.dumps(written))):
        for trace, branch in zip(traces, branches, strict=True):
            assert [list(trace.tokens[:end]) for end in trace.turn_ends] == [turns[turn] for turn in branch]
            assert trace.turn_sizes == [len(turn.sampled.tokens) for turn in branch]
            assert trace.routes.tobytes() == routes_of(trace.tokens, 0)
            expected = [(-1.0, 7) if acted else (0.0, -1) for acted in trace.action_mask]
            assert list(zip(trace.logprobs, trace.versions, strict=True)) == expected
            assert len(trace) == len(expected) and sum(trace.action_mask) == trace.action_tokens
