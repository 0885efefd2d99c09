"""The run's logs: metrics, events and spans, a JSON object a line."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from freewheel.records import Span
from freewheel.redaction import KNOWN
from freewheel.store.files import append_lines, drop_torn_line, read_lines, write_lines
from freewheel.store.folder import RunFolder
from freewheel.store.steps import StepLog
from freewheel.store.timeline import span_rows

Row: TypeAlias = dict[str, Any]


def is_step(row: Row) -> bool:
    """Whether a row of metrics is a step's, and not an evaluation's."""
    return "train/episodes" in row


class Journal:
    """Writes a run's metrics, events and spans, and passes them on to listeners.

    Its clock continues from where the logs end, so the time between a stop and a resume isn't counted.
    """

    def __init__(self, folder: RunFolder, steps: StepLog) -> None:
        self._folder = folder
        self._ledger = steps.ledger
        self.step = steps.done
        """The number of training steps done."""
        self.latest: dict[str, float] = {}
        self.on_metrics: list[Callable[[Row], None]] = []
        self.on_event: list[Callable[[Row], None]] = []
        self.write_error: OSError | None = None
        """The last failed write. Events and spans can't raise it to their callers, so the watchdog does."""
        for log in (folder.metrics, folder.events, folder.spans):
            drop_torn_line(log)
        self._reconcile_metrics(steps)
        elapsed = max((row["time"] for row in read_lines(folder.events)), default=0.0)
        for row in read_lines(folder.metrics):
            self._update_latest(row)
            elapsed = max(elapsed, row["time"])
        for span in read_lines(folder.spans):
            elapsed = max(elapsed, span["end"])
        self._started = time.monotonic() - elapsed

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self._started, 3)

    def row(self, step: int, fields: Row) -> Row:
        """A step's row also gets the buffer's depth, which the ledger knows."""
        row = {"step": step, "time": self.seconds} | fields
        if is_step(row):
            row["schedule/waiting"], row["schedule/running"] = self._ledger.buffer_depth()
        return row

    def metrics(self, row: Row) -> None:
        self._append(self._folder.metrics, [row])
        self._update_latest(row)
        for listener in self.on_metrics:
            listener(row)

    def step_done(self, row: Row) -> None:
        """Count a step that the redo log has committed, and write its metrics."""
        self.step = row["step"]
        self.metrics(row)

    def event(self, kind: str, message: str, **details: Any) -> None:
        row = self.row(self.step, {"kind": kind} | KNOWN.hide_in({"message": message} | details))
        with suppress(OSError):
            self._append(self._folder.events, [row])
        for listener in self.on_event:
            listener(row)

    def spans(self, worker: str, spans: list[Span]) -> None:
        with suppress(OSError):
            self._append(self._folder.spans, span_rows(worker, spans, self._started))

    def prune_spans(self, before: float) -> None:
        if before:
            kept = (span for span in read_lines(self._folder.spans) if span["end"] >= before)
            write_lines(self._folder.spans, kept)

    def _append(self, path: Path, rows: list[Row]) -> None:
        try:
            append_lines(path, rows)
        except OSError as error:
            self.write_error = error
            self._folder.release_disk_space()
            raise

    def _update_latest(self, row: Row) -> None:
        self.latest |= {key: value for key, value in row.items() if key not in ("step", "time")}

    def _reconcile_metrics(self, steps: StepLog) -> None:
        """Make the metrics agree with the redo log, which a crash can leave them behind or ahead of."""
        path = self._folder.metrics
        if any(row["step"] > self.step for row in read_lines(path)):
            kept = (row for row in read_lines(path) if row["step"] <= self.step)
            write_lines(path, kept)
        logged = max((row["step"] for row in read_lines(path) if is_step(row)), default=0)
        append_lines(path, steps.rows(after=logged))
