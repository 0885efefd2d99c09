"""spans.jsonl: what each worker did when. Whatever no span covers, it spent idle."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from freewheel.records import Span


def append_spans(path: Path, worker: str, spans: Sequence[Span], origin: float) -> None:
    """Times are written in seconds since `origin`, the start of the run."""
    with path.open("a", encoding="utf-8") as file:
        for span in spans:
            times = {"start": span.start - origin, "end": span.end - origin, "busy": span.busy}
            row = {"worker": worker, "activity": span.activity} | {key: round(times[key], 6) for key in times}
            file.write(json.dumps(row) + "\n")


def trace_events(path: Path) -> Iterator[dict[str, Any]]:
    """The spans in the Trace Event format, which Perfetto opens, with a track for each worker."""
    tracks: dict[str, int] = {}
    with path.open(encoding="utf-8") as file:
        for line in file:
            if not line.endswith("\n"):
                return  # it is still being written
            span = json.loads(line)
            if span["worker"] not in tracks:
                tracks[span["worker"]] = len(tracks) + 1
                place = {"pid": 1, "tid": len(tracks)}
                yield {"ph": "M", "name": "thread_name", **place, "args": {"name": span["worker"]}}
            start, end = round(span["start"] * 1e6), round(span["end"] * 1e6)
            yield {
                "ph": "X",
                "name": span["activity"],
                "pid": 1,
                "tid": tracks[span["worker"]],
                "ts": start,
                "dur": end - start,
                "args": {"busy_seconds": span["busy"]},
            }
