"""Records how a run ended: summary.json, and the event that goes with it."""

import errno
import shlex
import sqlite3
from contextlib import closing, suppress
from typing import Any

from freewheel.errors import RunError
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
    """Any thread may call this, because it reads through a database connection of its own."""
    folder = run_store.folder
    journal = run_store.journal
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
    }
    if error is not None:
        summary["error"] = KNOWN.hide(error)
    write_json(folder.summary, summary)
    return summary


def record_failure(run_store: RunStore, details: dict[str, Any], error: str) -> None:
    """The user is told the error in any case, so a disk that is still full is no further fault."""
    with suppress(*DISK_ERRORS):
        write_summary(run_store, "failed", details, error)
    run_store.journal.event("failed", error)


def explain_disk_error(error: OSError | sqlite3.Error, folder: RunFolder) -> RunError:
    resume = f"`freewheel resume {shlex.quote(str(folder.path))}`"
    if _is_disk_full(error):
        return RunError(
            f"The disk that holds {folder.path} is full. Make room for a few checkpoints, or lower "
            f"checkpoint.keep, and go on with {resume}."
        )
    return RunError(f"The run can't go on: {error}. Once that is fixed: {resume}.")


def _is_disk_full(error: OSError | sqlite3.Error) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    # An error that Python's own module raises has no code.
    return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
