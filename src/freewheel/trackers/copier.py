"""A tracker's process: follows a run's logs and copies them, until its standard input closes."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from freewheel.config.sections.trackers import WandbSettings
from freewheel.config.sharing import secrets_of, shareable_event, shareable_settings
from freewheel.config.stored import parse_stored
from freewheel.config.variables import as_plain, expand
from freewheel.redaction import Secrets
from freewheel.runtime.process_tree import kill_group
from freewheel.store.files import write_json
from freewheel.store.folder import RunFolder
from freewheel.store.readers.tail import Tail
from freewheel.terminal import printable
from freewheel.trackers.relays import LAST_SECONDS
from freewheel.trackers.tensorboard import TensorBoard
from freewheel.trackers.wandb import WeightsAndBiases

POLL_SECONDS = 2.0


class Tracker(Protocol):
    """What the copier needs from a tracking service."""

    def metrics(self, step: int, seconds: float, values: dict[str, float]) -> None: ...

    def event(self, step: int, kind: str, message: str) -> None: ...

    def flush(self) -> None: ...

    def close(self, *, failed: bool) -> None: ...


def copy(name: str, folder: RunFolder, is_over: threading.Event) -> None:
    """Copy a run's rows to a tracker.

    The number copied is saved, so that copying continues from there after a failure or a resume.
    """
    progress_file = folder.trackers / f"{name}.json"
    progress: dict[str, Any] = {"id": os.urandom(6).hex(), "metrics": 0, "events": 0}
    with suppress(FileNotFoundError):
        progress |= json.loads(progress_file.read_bytes())
    write_json(progress_file, progress)
    recipe = parse_stored(folder.recipe.read_text(encoding="utf-8"))
    secrets = Secrets(secrets_of(recipe))
    tracker = _open(name, folder, progress["id"], recipe)
    metrics = _NewRows(folder.metrics, progress["metrics"])
    events = _NewRows(folder.events, progress["events"])
    while True:
        is_last = is_over.is_set()
        for row in metrics.rows():
            step = row.pop("step")
            seconds = row.pop("time")
            tracker.metrics(step, seconds, {key: value for key, value in row.items() if value is not None})
        for row in events.rows():
            tracker.event(row["step"], row["kind"], printable(shareable_event(row, secrets)["message"]))
        copied = progress | {"metrics": metrics.seen, "events": events.seen}
        if copied != progress:
            tracker.flush()
            write_json(progress_file, copied)
            progress = copied
        if is_last:
            break
        is_over.wait(POLL_SECONDS)
    has_summary = folder.summary.exists()
    tracker.close(failed=not has_summary or json.loads(folder.summary.read_bytes())["status"] == "failed")


class _NewRows:
    """The rows of a log that no earlier process has copied."""

    def __init__(self, log: Path, copied: int) -> None:
        self._tail = Tail(log)
        self._copied = copied
        self.seen = 0

    def rows(self) -> Iterator[dict[str, Any]]:
        for row in self._tail.rows():
            self.seen += 1
            if self.seen > self._copied:
                yield row
        self._copied = self.seen  # a power cut can leave a log shorter than it was


def _open(name: str, folder: RunFolder, run_id: str, recipe: dict[str, Any]) -> Tracker:
    settings = shareable_settings(recipe)
    if name == "tensorboard":
        return TensorBoard(folder.trackers / name, settings)
    wandb_settings = WandbSettings(**as_plain(expand(recipe["trackers"]["wandb"])))
    return WeightsAndBiases(wandb_settings, folder, run_id, settings)


def _wait_for_run_to_end(is_over: threading.Event) -> None:
    """If the run was killed, nobody else is left to end a tracker that hangs."""
    os.read(0, 1)
    is_over.set()
    time.sleep(2 * LAST_SECONDS)
    kill_group(os.getpid())


if __name__ == "__main__":
    over = threading.Event()
    threading.Thread(target=_wait_for_run_to_end, args=(over,), daemon=True).start()
    # A job scheduler sends it to every process. This one waits for the run to write its last rows.
    signal.signal(signal.SIGTERM, lambda *_: None)
    copy(sys.argv[1], RunFolder(Path(sys.argv[2])), over)
