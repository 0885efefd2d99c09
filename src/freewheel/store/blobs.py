"""An episode's traces as compact bytes.

A blob is the byte 2, and then zlib-compressed, little-endian data. For each trace that holds its link in the
tree, eight uint32 counts, and the columns that they count, in the order and with the types of `_COLUMNS`.

A blob of format 1 has neither the first byte nor the links. A resumed run has blobs of both formats.
"""

import struct
import zlib
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from freewheel.records import Trace

_COLUMNS = {
    "own_tokens": "i",
    "own_mask": "b",
    "own_logprobs": "f",
    "own_versions": "i",
    "turn_ends": "i",
    "support_sizes": "i",
    "supports": "i",
    "own_routes": "B",
}
_COUNTS = struct.Struct(f"<{len(_COLUMNS)}I")
_LINK = struct.Struct("<2I")
"""The index of a trace's parent, and how many tokens it inherits. Both are 0 for a root."""
_FORMAT_2 = b"\x02"
"""No zlib stream begins with this byte."""


def pack_traces(traces: Sequence[Trace]) -> bytes:
    """A trace's parent must come before it."""
    pieces = []
    indices: dict[int, int] = {}
    for index, trace in enumerate(traces):
        indices[id(trace)] = index
        parent_index = indices[id(trace.parent)] if trace.inherited else 0
        pieces.append(_LINK.pack(parent_index, trace.inherited))
        columns = [np.asarray(getattr(trace, name), f"<{code}") for name, code in _COLUMNS.items()]
        pieces.append(_COUNTS.pack(*map(len, columns)))
        pieces.extend(column.tobytes() for column in columns)
    return _FORMAT_2 + zlib.compress(b"".join(pieces), 1)


def unpack_traces(blob: bytes) -> list[Trace]:
    has_links = blob.startswith(_FORMAT_2)
    data = zlib.decompress(blob.removeprefix(_FORMAT_2))
    offset = 0
    traces: list[Trace] = []
    while offset < len(data):
        parent = None
        inherited = 0
        if has_links:
            parent_index, inherited = _LINK.unpack_from(data, offset)
            offset += _LINK.size
            parent = traces[parent_index] if inherited else None
        counts = _COUNTS.unpack_from(data, offset)
        offset += _COUNTS.size
        columns: dict[str, Any] = {}
        for (name, code), count in zip(_COLUMNS.items(), counts, strict=True):
            values = np.frombuffer(data, f"<{code}", count, offset)
            offset += values.nbytes
            columns[name] = array(code, values.astype(code).tobytes())
        columns["turn_ends"] = columns["turn_ends"].tolist()
        traces.append(Trace(parent, inherited, **columns))
    return traces
