"""turns.db: the finished turns and the latest snapshot of each running episode, as opaque bytes.

It is apart from episodes.db because a snapshot may hold any secret, and because nothing else reads it. The
ledger decides which episodes may go on, so a log that outlives its episode in a crash is only deleted later.

Each rollout worker has such a file of its own, which only the controller opens once that worker has gone.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec

from freewheel.errors import InputError
from freewheel.store.files import OWNER_ONLY

# With an exclusive lock WAL needs no shared memory, so it is safe on a network's disk too.
_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = OFF;
-- Each row has one or more turns. There is no index, so that a write only appends.
CREATE TABLE IF NOT EXISTS turns (row INTEGER PRIMARY KEY, episode INTEGER NOT NULL, turns BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS snapshots (episode INTEGER PRIMARY KEY, snapshot BLOB NOT NULL);
"""


class LogEntry(NamedTuple):
    """Turns of one episode, and the snapshot that was taken after the last of them, or empty bytes."""

    turns: Sequence[bytes]
    snapshot: bytes


class TurnLogFile:
    """The file is made at the first write, and removed when it is closed with nothing in it."""

    def __init__(self, path: Path, on_failure: Callable[[], None] = lambda: None) -> None:
        self._path = path
        self._on_failure = on_failure
        self._db: sqlite3.Connection | None = None
        self._rows: dict[int, list[int]] = defaultdict(list)
        self._next_row = 0

    def __contains__(self, episode: int) -> bool:
        return episode in self._rows

    def read(self) -> dict[int, LogEntry]:
        """Every episode's whole log. Call it before any write."""
        if not self._path.exists():
            return {}
        self._rows.clear()
        turns: dict[int, list[bytes]] = defaultdict(list)
        try:
            with self._transaction() as db:
                for row, episode, packed in db.execute("SELECT * FROM turns ORDER BY row"):
                    self._rows[episode].append(row)
                    self._next_row = row + 1
                    turns[episode] += msgspec.msgpack.decode(packed, type=list[bytes])
                snapshots = dict(db.execute("SELECT * FROM snapshots"))
        except sqlite3.OperationalError:
            raise  # the disk's fault, not the file's
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            raise InputError(
                f"{self._path} is damaged: {error}. Delete it, and the unfinished episodes will start again."
            ) from None
        return {episode: LogEntry(logged, snapshots.get(episode, b"")) for episode, logged in turns.items()}

    def write(self, entries: Mapping[int, LogEntry], deleted: Collection[int] = ()) -> None:
        """In one transaction, delete some episodes' logs, and then append to others."""
        stored = [episode for episode in deleted if episode in self._rows]
        if not (entries or stored):
            return
        old_rows = [(row,) for episode in stored for row in self._rows.pop(episode)]
        new_rows = []
        for row, (episode, entry) in enumerate(entries.items(), self._next_row):
            self._rows[episode].append(row)
            new_rows.append((row, episode, msgspec.msgpack.encode(entry.turns)))
        self._next_row += len(new_rows)
        snapshots = [(episode, entry.snapshot) for episode, entry in entries.items() if entry.snapshot]
        with self._transaction() as db:
            db.executemany("DELETE FROM turns WHERE row = ?", old_rows)
            db.executemany("DELETE FROM snapshots WHERE episode = ?", [(episode,) for episode in stored])
            db.executemany("INSERT INTO turns VALUES (?, ?, ?)", new_rows)
            db.executemany("INSERT OR REPLACE INTO snapshots VALUES (?, ?)", snapshots)

    def revoke(self, episode: int, *, keeps_turns: bool) -> None:
        """Delete an episode's snapshot, or its whole log, in such a way that no power cut brings it back."""
        if episode not in self._rows:
            return
        self.write({}, () if keeps_turns else [episode])
        with self._transaction() as db:
            db.execute("DELETE FROM snapshots WHERE episode = ?", (episode,))
        self.flush()

    def flush(self) -> None:
        """Make every write so far survive a power cut."""
        if self._db:
            self._db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def take_over(self, folder: Path) -> None:
        """Move here the logs that rollout workers have left in `folder`."""
        for path in sorted(folder.glob("*.db")):
            entries = read_left_logs(path)
            if not self._db:
                self.read()
            self.write(entries, deleted=entries)
            remove_logs(path)

    def close(self) -> None:
        if self._db is None:
            return
        self._db.close()
        self._db = None
        if not self._rows:
            self._path.unlink(missing_ok=True)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._db is None:
                self._db = self._connect()
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                yield self._db
        except sqlite3.Error:
            self._on_failure()
            raise

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(exist_ok=True)
        self._path.touch(OWNER_ONLY)
        db = sqlite3.connect(self._path, isolation_level=None)
        try:
            db.executescript(_SCHEMA)
        except sqlite3.Error:
            db.close()
            raise
        return db


def read_left_logs(path: Path) -> dict[int, LogEntry]:
    """A worker that is only cut off still holds its lock. It may yet revoke a log, so none of its is used."""
    try:
        with closing(TurnLogFile(path)) as file:
            return file.read()
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
            raise
        return {}


def remove_logs(path: Path) -> None:
    for suffix in ("", "-wal"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)
