"""A run's last word: summary.json, and the event that goes with it."""

import errno
import sqlite3
from contextlib import closing, suppress
from typing import Any

from freewheel.errors import InputError, RunError
from freewheel.redaction import KNOWN
from freewheel.store.database import Database
from freewheel.store.files import write_json
from freewheel.store.folder import RunFolder
from freewheel.store.format import FORMAT
from freewheel.store.ledger import Ledger
from freewheel.store.run_store import RunStore

DISK_ERRORS = (OSError, sqlite3.Error)


def write_summary(
    run_store: RunStore, status: str, details: dict[str, Any], error: str | None = None
) -> dict[str, Any]:
    """It reads through a connection of its own, so any thread may call it."""
    folder, journal = run_store.folder, run_store.journal
    folder.release_disk_space()
    with closing(Database(folder.episodes)) as database:
        episodes = Ledger(database).counts()
    summary = {
        "format": FORMAT,
        "status": status,
        "dir": str(folder.path),
        "steps": journal.step,
        "seconds": journal.seconds,
        "episodes": episodes,
        "best": run_store.checkpoints.best(),
        **details,
        "metrics": journal.latest,
        **({} if error is None else {"error": KNOWN.hide(error)}),
    }
    write_json(folder.summary, summary)
    return summary


def record_failure(run_store: RunStore, details: dict[str, Any], error: str) -> None:
    """The user is told the error in any case, so a disk that is still full is no further fault."""
    with suppress(*DISK_ERRORS):
        write_summary(run_store, "failed", details, error)
    run_store.journal.event("failed", error)


def explain(error: Exception, folder: RunFolder) -> Exception:
    """The error as the user should get it."""
    if not isinstance(error, DISK_ERRORS):
        return error
    is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "is full" in str(error)
    if is_full:
        return RunError(
            f"The disk that holds {folder.path} is full. Make room for a few checkpoints, or lower "
            f"checkpoint.keep, and go on with `freewheel resume {folder.path}`."
        )
    return RunError(f"The run can't go on: {error}. Once that is mended: `freewheel resume {folder.path}`.")


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, InputError | RunError) else repr(error)
