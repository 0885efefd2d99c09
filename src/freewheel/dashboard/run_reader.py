"""A run folder that is being watched. Any of its files may be missing, half written or damaged."""

import hashlib
import json
import os
import re
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from freewheel.config.sharing import secrets_of
from freewheel.config.stored import parse_stored
from freewheel.dashboard.curves import Metrics
from freewheel.dashboard.events import RunEvents
from freewheel.dashboard.task_map import TaskMap
from freewheel.dashboard.timeline import Timeline
from freewheel.errors import InputError
from freewheel.redaction import Secrets
from freewheel.store.episode_files import layout
from freewheel.store.files import LOCK_FILE, is_locked
from freewheel.store.folder import RunFolder
from freewheel.store.format import check_format
from freewheel.store.readers.tail import Tail
from freewheel.store.reading import SILENT_SECONDS, open_to_read

ENDED = ("finished", "stopped", "failed")


class RunReader:
    """One run's files, read incrementally and shared by the server's threads."""

    def __init__(self, folder: RunFolder, name: str) -> None:
        self.folder = folder
        self.name = name
        self.id = run_id(folder.path)
        self.metrics = Metrics(Tail(folder.metrics))
        self.warm_start = Metrics(Tail(folder.warm_start), has_times=False)
        self.events = RunEvents(Tail(folder.events))
        self.timeline = Timeline(Tail(folder.spans))
        self.task_map = TaskMap()
        self._faults: dict[Path, str] = {}
        self._secrets = Secrets()
        self._recipe_stamp: tuple[float, int] | None = None
        self._lock = threading.RLock()

    @contextmanager
    def refreshed(self) -> Iterator[None]:
        """Read what is new in the logs, and keep them unchanged during the block."""
        with self._lock:
            for log in (self.metrics, self.warm_start, self.events, self.timeline):
                with self._recording_errors(log.tail.path):
                    self.check_inside(log.tail.path)
                    log.update()
            with self._recording_errors(self.folder.episodes):
                if self.folder.is_run:
                    with self.database() as db:
                        self.task_map.update(db)
            yield

    @contextmanager
    def database(self) -> Iterator[sqlite3.Connection]:
        path = self.folder.episodes
        for suffix in ("", "-wal", "-shm", "-journal"):
            self.check_inside(path.with_name(path.name + suffix))
        self.check_inside(path.with_name(layout.FOLDER))
        if not path.exists():
            raise InputError(f"{self.name} has no {path.name}, so it has no episodes to show.")
        try:
            with closing(open_to_read(path)) as db:
                yield db
        except (sqlite3.DatabaseError, json.JSONDecodeError, zlib.error) as error:
            raise InputError(f"{path} can't be read: {error}.") from None

    def check_inside(self, path: Path) -> Path:
        """Returns `path`, unless it leaves the run folder: one from someone else may link to anywhere."""
        if not Path(os.path.realpath(path)).is_relative_to(self.folder.path):
            raise InputError(f"{path} is a link out of the run folder, and is not read.")
        return path

    def recipe(self) -> dict[str, Any]:
        return self._read_dict(self.folder.recipe, parse_stored)

    def secrets(self) -> Secrets:
        """What its events and episodes may quote, and must not show."""
        with self._lock:
            stamp = _file_stamp(self.folder.recipe)
            if stamp != self._recipe_stamp:
                self._secrets.add(secrets_of(self.recipe()))
                self._recipe_stamp = stamp
            return self._secrets

    def summary(self) -> dict[str, Any]:
        return self._read_dict(self.folder.summary, _parse_json)

    def evaluation(self) -> dict[str, Any]:
        return self._read_dict(self.folder.evaluation, _parse_json)

    def usage(self) -> dict[str, Any]:
        return self._read_dict(self.folder.usage, _parse_json)

    def best(self) -> dict[str, Any]:
        return self._read_dict(self.folder.checkpoints.best_file, _parse_json)

    def fork(self) -> dict[str, Any]:
        return self._read_dict(self.folder.fork, _parse_json)

    def status(self) -> str:
        status = self.summary().get("status")
        if status in ENDED:
            return str(status)
        alive: bool | None = False
        lock = self.folder.path / LOCK_FILE
        with self._recording_errors(lock):
            self.check_inside(lock)
            alive = is_locked(self.folder.path)
        if alive is None:
            logs = (self.folder.metrics, self.folder.events, self.folder.spans)
            alive = time.time() - max(_file_stamp(log)[0] for log in logs) < SILENT_SECONDS
        return "running" if alive else "crashed"

    def change_markers(self) -> dict[str, str]:
        """Cheap to compute. Each marker changes when its files do, which tells the page what to fetch."""
        folder = self.folder
        logs = (folder.metrics, folder.events, folder.usage, folder.recipe, folder.checkpoints.best_file)
        # An evaluation logs nothing as its episodes end.
        others = (folder.episodes.with_name(f"{folder.episodes.name}-wal"),) if folder.is_evaluation else ()
        return {
            "id": self.id,
            "logs": str([self.status(), *map(_file_stamp, (*logs, folder.warm_start, *others))]),
            "spans": str(_file_stamp(folder.spans)),
        }

    def faults(self) -> list[str]:
        tails = (self.metrics.tail, self.warm_start.tail, self.events.tail, self.timeline.tail)
        damaged = [
            f"{tail.path.name} has damaged lines, left out: {tail.damaged}." for tail in tails if tail.damaged
        ]
        return [*self._faults.values(), *damaged]

    def without_folder(self, message: str) -> str:
        """Makes the paths in it relative to the run folder."""
        return message.replace(f"{self.folder.path}{os.sep}", "")

    def _read_dict(self, path: Path, parse: Callable[[str], Any]) -> dict[str, Any]:
        with self._recording_errors(path), suppress(FileNotFoundError):
            return dict(parse(self.check_inside(path).read_text(encoding="utf-8")))
        return {}

    @contextmanager
    def _recording_errors(self, path: Path) -> Iterator[None]:
        """One bad file must not hide the others, so what is wrong with it is shown beside them."""
        with self._lock:
            self._faults.pop(path, None)
            try:
                yield
            except (InputError, OSError, ValueError, TypeError) as error:
                message = str(error) if isinstance(error, InputError) else f"{path} can't be read: {error}."
                self._faults[path] = self.without_folder(message)


def run_id(path: Path) -> str:
    """What an address calls a run. It depends on the folder alone, and not on what else is shown."""
    name = re.sub(r"[^A-Za-z0-9_.]+", "-", path.name)
    return f"{name:.40}-{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"


def watch(paths: Sequence[Path]) -> list[RunReader]:
    """Reads all that the runs have logged, so that the first view is as quick as the rest."""
    folders = {folder.path: folder for folder in map(_run_folder, paths)}
    runs = [RunReader(folder, _name(path, list(folders))) for path, folder in folders.items()]
    for run in runs:
        with run.refreshed():
            found = run.summary().get("format")
            if isinstance(found, int):
                check_format(found, run.folder.summary)
    return runs


def _run_folder(path: Path) -> RunFolder:
    """What a crash or a partial copy left of a run counts as one."""
    folder = RunFolder(Path(os.path.realpath(path)))
    try:
        if folder.is_run or (
            folder.recipe.is_file() and (folder.metrics.is_file() or (path / LOCK_FILE).is_file())
        ):
            return folder
        if path.is_dir() and any(RunFolder(child).is_run for child in path.iterdir()):
            raise InputError(
                f"{path} is not a run folder, but holds some. To show them all, name {path / '*'}."
            )
        return RunFolder.existing(path)
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.") from None


def _name(path: Path, among: list[Path]) -> str:
    """The shortest end of its path that no other run has."""
    depth = 1
    while sum(other.parts[-depth:] == path.parts[-depth:] for other in among) > 1:
        depth += 1
    return "/".join(path.parts[-depth:])


def _file_stamp(path: Path) -> tuple[float, int]:
    with suppress(OSError):  # reading it says what is wrong
        found = path.lstat()
        return found.st_mtime, found.st_size
    return 0, 0


def _parse_json(text: str) -> Any:
    return json.loads(text, parse_constant=lambda _: None)
