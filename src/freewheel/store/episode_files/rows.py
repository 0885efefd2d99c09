"""The row of an episode that is in a file. Its `details` have the location, and the fields that queries read.

Whatever else is written to the row later, such as a group's reward or a teacher's scores, overrides the file.
"""

import json
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from freewheel.records import FileLocation
from freewheel.store.episode_files.layout import read_text, read_traces_blob

LOCATION = "file"
"""The first key of such a row's details."""
_START = f'{{"{LOCATION}": '
IS_IN_FILE = f"details LIKE '{_START}%'"

Query: TypeAlias = Callable[[str, Sequence[Any]], Iterable[Any]]
"""Runs SQL with its values, and gives the rows."""


def location_in(details: str) -> FileLocation | None:
    return FileLocation(*json.loads(details)[LOCATION]) if details.startswith(_START) else None


def run_of(query: Query) -> Path:
    ((file,),) = query("SELECT file FROM pragma_database_list WHERE name = 'main'", ())
    return Path(file).parent


def details_of(row: sqlite3.Row, query: Query) -> str:
    """Any row's whole details, as JSON."""
    location = location_in(row["details"])
    if location is None:
        return str(row["details"])
    overrides = json.loads(row["details"])
    del overrides[LOCATION]
    return json.dumps(json.loads(read_text(run_of(query), location).details) | overrides)


def traces_of(row: sqlite3.Row, query: Query) -> bytes:
    """Any row's blob of traces."""
    location = None if row["traces"] else location_in(row["details"])
    return read_traces_blob(run_of(query), location) if location else bytes(row["traces"])
