"""Opens episodes.db for reading, in a way that is safe beside its writer, on this host or another."""

import sqlite3
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from freewheel.errors import InputError
from freewheel.store.disks import is_local
from freewheel.store.files import is_locked
from freewheel.store.format import check_format

SILENT_SECONDS = 600
"""A run on another machine that has written nothing for so long is taken to be dead."""


def open_to_read(path: Path) -> sqlite3.Connection:
    """Close it soon: it may hold a lock that the writer waits for, or count on there being no writer."""
    try:
        db = sqlite3.connect(f"{path.absolute().as_uri()}?{_open_mode(path)}", uri=True, timeout=60)
        with ExitStack() as on_failure:
            on_failure.callback(db.close)
            db.execute("PRAGMA query_only = ON")
            check_format(db.execute("PRAGMA user_version").fetchone()[0], path)
            db.execute("SELECT 1 FROM episodes LIMIT 1").fetchall()
            on_failure.pop_all()
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path} can't be read: {error}.") from None
    db.row_factory = sqlite3.Row
    return db


def _open_mode(path: Path) -> str:
    log = path.with_name(f"{path.name}-wal")
    if log.exists():
        if _is_written_on_another_host(log):
            raise InputError(
                f"{path} is being written on another host, in SQLite's WAL mode, which can't be shared over "
                "a network. Read its episodes on that host, or once the run has ended."
            )
        return "mode=ro"
    if path.with_name(f"{path.name}-journal").exists():
        return "mode=rw"  # so that SQLite can undo a transaction that a crash cut short
    # With neither it has no writer. Unless SQLite is told so, it makes a log, and needs the right to.
    return "mode=ro&immutable=1"


def _is_written_on_another_host(log: Path) -> bool:
    run = log.absolute().parent
    if is_local(run) or is_locked(run) is not None:
        return False
    with suppress(FileNotFoundError):
        return time.time() - log.stat().st_mtime < SILENT_SECONDS
    return False
