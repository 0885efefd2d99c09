"""Episodes whose traces inherit tokens from each other."""

from freewheel.records import Trace


def random_tree(rng, count, vocabulary):
    """Each trace takes most of a recent one's tokens, as after a rewrite."""
    traces = []
    for _ in range(count):
        trace = Trace()
        if traces and rng.random() < 0.9:
            parent = rng.choice(traces[-3:])
            trace = Trace(parent, max(1, len(parent) - rng.randint(1, 8)))
        for _ in range(rng.randint(1, 2)):
            trace.add_context(rng.choices(vocabulary, k=rng.randint(1, 5)))
            size = rng.randint(1, 4)
            trace.add_turn(rng.choices(vocabulary, k=size), [-5.0] * size, [0] * size)
        traces.append(trace)
    return traces


def flattened(trace):
    """The same trace, holding all its tokens itself."""
    columns = (trace.tokens, trace.action_mask, trace.logprobs, trace.versions)
    return Trace(None, 0, *columns, trace.turn_ends, own_routes=trace.routes)
