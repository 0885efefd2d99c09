"""Traces as compact bytes.

A blob is zlib-compressed and little-endian. For each trace it holds eight uint32 counts, and then the
columns that they count, in the order and with the types of `_COLUMNS`.
"""

import struct
import zlib
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from freewheel.records import Trace

_COLUMNS = {
    "tokens": "i",
    "action_mask": "b",
    "logprobs": "f",
    "versions": "i",
    "turn_ends": "i",
    "support_sizes": "i",
    "supports": "i",
    "routes": "B",
}
_COUNTS = struct.Struct(f"<{len(_COLUMNS)}I")


def pack_traces(traces: Sequence[Trace]) -> bytes:
    pieces = []
    for trace in traces:
        columns = [np.asarray(getattr(trace, name), f"<{code}") for name, code in _COLUMNS.items()]
        pieces.append(_COUNTS.pack(*map(len, columns)))
        pieces.extend(column.tobytes() for column in columns)
    return zlib.compress(b"".join(pieces), 1)


def unpack_traces(blob: bytes) -> list[Trace]:
    data = zlib.decompress(blob)
    offset = 0
    traces = []
    while offset < len(data):
        counts = _COUNTS.unpack_from(data, offset)
        offset += _COUNTS.size
        columns: dict[str, Any] = {}
        for (name, code), count in zip(_COLUMNS.items(), counts, strict=True):
            values = np.frombuffer(data, f"<{code}", count, offset)
            offset += values.nbytes
            columns[name] = array(code, values.astype(code).tobytes())
        columns["turn_ends"] = columns["turn_ends"].tolist()
        traces.append(Trace(**columns))
    return traces
