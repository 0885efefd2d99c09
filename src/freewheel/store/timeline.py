"""spans.jsonl: what each worker did when. Whatever no span covers, it spent idle."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from freewheel.records import Span
from freewheel.store.files import read_lines


def span_rows(worker: str, spans: Sequence[Span], origin: float) -> list[dict[str, Any]]:
    """Times are written in seconds since `origin`, the start of the run."""
    return [
        {
            "worker": worker,
            "activity": span.activity,
            "start": round(span.start - origin, 6),
            "end": round(span.end - origin, 6),
            "busy": round(span.busy, 6),
        }
        for span in spans
    ]


def trace_events(path: Path) -> Iterator[dict[str, Any]]:
    """The spans in the Trace Event format, which Perfetto opens, with a track for each worker."""
    tracks: dict[str, int] = {}
    for span in read_lines(path):
        if span["worker"] not in tracks:
            tracks[span["worker"]] = len(tracks) + 1
            track = {"pid": 1, "tid": len(tracks)}
            yield {"ph": "M", "name": "thread_name", **track, "args": {"name": span["worker"]}}
        start = round(span["start"] * 1e6)
        end = round(span["end"] * 1e6)
        yield {
            "ph": "X",
            "name": span["activity"],
            "pid": 1,
            "tid": tracks[span["worker"]],
            "ts": start,
            "dur": end - start,
            "args": {"busy_seconds": span["busy"]},
        }
