"""The run's logs: metrics, events and spans, a JSON object a line."""

import json
import time
from pathlib import Path
from typing import Any, Protocol

from freewheel.records import Span
from freewheel.store.folder import RunFolder
from freewheel.store.timeline import append_spans


class Listener(Protocol):
    def on_metrics(self, row: dict[str, Any]) -> None: ...
    def on_event(self, row: dict[str, Any]) -> None: ...


class Journal:
    def __init__(self, folder: RunFolder, listener: Listener) -> None:
        self._folder, self._listener = folder, listener
        self._started = time.monotonic()
        self.step = 0
        """The number of training steps done."""
        self.latest: dict[str, float] = {}
        for log in (folder.metrics, folder.events, folder.spans):
            log.touch()

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self._started, 3)

    def metrics(self, step: int, values: dict[str, float]) -> None:
        self.latest |= values
        self._listener.on_metrics(self._append(self._folder.metrics, step, values))

    def event(self, kind: str, message: str) -> None:
        self._listener.on_event(
            self._append(self._folder.events, self.step, {"kind": kind, "message": message})
        )

    def spans(self, worker: str, spans: list[Span]) -> None:
        append_spans(self._folder.spans, worker, spans, self._started)

    def _append(self, path: Path, step: int, fields: dict[str, Any]) -> dict[str, Any]:
        row = {"step": step, "time": self.seconds} | fields
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        return row
