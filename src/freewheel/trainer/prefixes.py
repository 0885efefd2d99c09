"""The order in which sequences share the most, and how much each shares."""

from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from freewheel.records import SequenceId, Trace

Tokens: TypeAlias = NDArray[np.int32]


def model_input(trace: Trace) -> Tokens:
    """The tokens that the model must read: all before the last action, which predicts nothing."""
    return np.frombuffer(trace.tokens, dtype=np.int32)[: trace.turn_ends[-1] - 1]


def in_prefix_order(inputs: Mapping[SequenceId, Tokens]) -> Iterator[tuple[SequenceId, Tokens, int]]:
    """Each sequence, sorted, with the length of the prefix that it has in common with the one before."""
    previous = np.empty(0, dtype=np.int32)
    for name in sorted(inputs, key=lambda name: inputs[name].tobytes()):
        tokens = inputs[name]
        overlap = min(len(tokens), len(previous))
        differences = np.flatnonzero(tokens[:overlap] != previous[:overlap])
        yield name, tokens, int(differences[0]) if len(differences) else overlap
        previous = tokens
