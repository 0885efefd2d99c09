"""How a tree of turns becomes traces."""

from freewheel.chat.reply import Thinking
from freewheel.chat.trace_builder import SampledTokens, TraceBuilder, Turn, split_into_branches

from support.chats import make_renderer


def turn(parent, new_context, tokens, routes):
    inherited = parent.context_length + len(parent.sampled.tokens) if parent else 0
    made = Turn(parent, new_context, inherited + len(new_context))
    sampled = SampledTokens(tokens, [-1.0] * len(tokens), [7] * len(tokens), routes=routes)
    made.set_sampled(sampled, Thinking.NO_BLOCK)
    return made


def test_a_second_child_starts_a_trace_that_inherits_tokens_and_routes_and_trains_on_none_of_them():
    root = turn(None, [1, 2], [3, 4], b"abc")
    first = turn(root, [5], [6], b"de")
    other_root = turn(None, [8], [9], b"x")
    second = turn(root, [10], [11, 12], b"fgh")
    assert (second.context(), second.routed_tokens, root.routed_tokens) == ([1, 2, 3, 4, 10], 3, 0)

    traces = []
    builder = TraceBuilder(make_renderer(), traces)
    for branch in split_into_branches([root, other_root, first, second]):
        for node in branch:
            builder.write_context(node)
            builder.write_sampled(node)

    assert [list(trace.tokens) for trace in traces] == [[1, 2, 3, 4, 5, 6], [8, 9], [1, 2, 3, 4, 10, 11, 12]]
    assert [list(trace.action_mask) for trace in traces] == [
        [0, 0, 1, 1, 0, 1],
        [0, 1],
        [0, 0, 0, 0, 0, 1, 1],
    ]
    assert [trace.routes.tobytes() for trace in traces] == [b"abcde", b"x", b"abcfgh"]
    assert [trace.turn_ends for trace in traces] == [[4, 6], [2], [7]]
