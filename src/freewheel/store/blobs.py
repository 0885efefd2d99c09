"""Traces as compact bytes.

A blob is zlib-compressed. For each trace it holds, little-endian: two uint32 counts, of tokens and of
turns; int32 tokens; int8 action mask; float32 log-probabilities; int32 versions; int32 turn ends.
"""

import struct
import zlib
from array import array
from collections.abc import Sequence

import numpy as np

from freewheel.records import Trace

_COUNTS = struct.Struct("<II")
_COLUMNS = (("i", "<i4"), ("b", "i1"), ("f", "<f4"), ("i", "<i4"), ("i", "<i4"))


def pack_traces(traces: Sequence[Trace]) -> bytes:
    pieces = []
    for trace in traces:
        pieces.append(_COUNTS.pack(len(trace), len(trace.turn_ends)))
        columns = (trace.tokens, trace.action_mask, trace.logprobs, trace.versions, trace.turn_ends)
        pieces += [
            np.asarray(column, kind).tobytes() for column, (_, kind) in zip(columns, _COLUMNS, strict=True)
        ]
    return zlib.compress(b"".join(pieces), 1)


def unpack_traces(blob: bytes) -> list[Trace]:
    data, offset, traces = zlib.decompress(blob), 0, []
    while offset < len(data):
        length, turns = _COUNTS.unpack_from(data, offset)
        offset += _COUNTS.size
        columns = []
        for (code, kind), count in zip(_COLUMNS, (length, length, length, length, turns), strict=True):
            values = np.frombuffer(data, kind, count, offset)
            offset += values.nbytes
            columns.append(array(code, values.tolist()))
        traces.append(Trace(columns[0], columns[1], columns[2], columns[3], columns[4].tolist()))
    return traces
