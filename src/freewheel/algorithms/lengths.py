"""What depends on an episode's length: its segments under compaction, and the overlong penalty. No torch."""

from collections.abc import Sequence

from freewheel.records import Trace, TraceOutline


def segment_sizes(trace: Trace | TraceOutline, budget: int | None) -> list[int]:
    """The action tokens in each segment. A segment takes whole turns, up to `budget` new tokens.

    A turn's new tokens are its own and those of the observation before it. The prompt isn't counted.
    """
    if not trace.turn_ends:
        return []
    if budget is None:
        return [trace.action_tokens]
    mask = trace.action_mask.tobytes()
    sizes = [0]
    start = mask.index(1)
    previous = start
    for end in trace.turn_ends:
        if end - start > budget and sizes[-1]:
            start = previous
            sizes.append(0)
        sizes[-1] += mask.count(1, previous, end)
        previous = end
    return sizes


def overlong_share(traces: Sequence[Trace], turn_limit: int, episode_limit: int, buffer: float) -> float:
    """DAPO's ramp: 0 until a turn or a context enters the last `buffer` of its limit, and 1 at the limit."""
    used = 0.0
    for trace in traces:
        used = max(used, max(trace.turn_sizes, default=0) / turn_limit, len(trace) / episode_limit)
    return min(1.0, max(0.0, 1 - (1 - used) / buffer))
