"""The order in which sequences share the most, and how much each shares."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from freewheel.model.attention.tree import common_length
from freewheel.records import SequenceId, Trace

Tokens: TypeAlias = NDArray[np.int32]


def model_input(trace: Trace) -> Tokens:
    """The tokens that the model must read: all before the last action, which predicts nothing."""
    return np.frombuffer(trace.tokens, dtype=np.int32)[: trace.turn_ends[-1] - 1]


def route_rows(trace: Trace) -> NDArray[np.uint8]:
    """The bytes of each input token's recorded routes."""
    return np.frombuffer(trace.routes, dtype=np.uint8).reshape(trace.turn_ends[-1] - 1, -1)


def in_prefix_order(traces: Mapping[SequenceId, Trace]) -> Iterator[tuple[SequenceId, Tokens, int]]:
    """Each sequence's input, sorted, with the length of the prefix that it shares with the one before."""
    keys = {sequence_id: _token_keys(trace) for sequence_id, trace in traces.items()}
    previous: NDArray[np.integer] = np.empty(0, dtype=np.int32)
    for sequence_id in sorted(keys, key=lambda sequence_id: keys[sequence_id].tobytes()):
        shared = common_length(previous, keys[sequence_id])
        yield sequence_id, model_input(traces[sequence_id]), shared
        previous = keys[sequence_id]


def shared_length(first: Trace, second: Trace) -> int:
    return common_length(_token_keys(first), _token_keys(second))


def _token_keys(trace: Trace) -> NDArray[np.integer]:
    """What must be equal for a token to be shared: its id, or with routes a 64-bit hash of both."""
    tokens = model_input(trace)
    if not trace.routes:
        return tokens
    rows = route_rows(trace)
    hashes: NDArray[np.uint64] = np.einsum("tb,b->t", rows, _multipliers(rows.shape[1]), dtype=np.uint64)
    return hashes + tokens.astype(np.uint64)


@cache
def _multipliers(count: int) -> NDArray[np.uint64]:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)
