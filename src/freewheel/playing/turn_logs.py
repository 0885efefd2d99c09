"""Stores the turn logs of a run's episodes, in time that the process which plays them can spare."""

import asyncio
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Protocol

from freewheel.rollout.continuation.log import TurnLog
from freewheel.store.continuation.turn_logs import LogEntry, TurnLogFile

BUSY_SHARE = 0.005
MOST_SAVED_SECONDS = 0.002
LOOK_SECONDS = 0.02


class EventLog(Protocol):
    """The run's journal, or the way to it."""

    def event(self, kind: str, message: str) -> None: ...


class SpareTime:
    """The CPU time that logging may take: all that the process is idle, and a small share of the rest."""

    def __init__(self) -> None:
        self._seconds = MOST_SAVED_SECONDS
        self._looked_at = time.monotonic()
        self._cpu_seconds = time.thread_time()
        self._queued_seconds = _queued_seconds()

    def charge(self, seconds: float) -> None:
        self._seconds -= seconds

    def is_left(self) -> bool:
        if self._seconds <= 0 and time.monotonic() - self._looked_at >= LOOK_SECONDS:
            self._earn()
        return self._seconds > 0

    def _earn(self) -> None:
        now = time.monotonic()
        cpu_seconds = time.thread_time()
        queued_seconds = _queued_seconds()
        busy = cpu_seconds - self._cpu_seconds
        idle = max(0.0, now - self._looked_at - busy - (queued_seconds - self._queued_seconds))
        self._seconds = min(self._seconds + idle + BUSY_SHARE * busy, MOST_SAVED_SECONDS)
        self._looked_at = now
        self._cpu_seconds = cpu_seconds
        self._queued_seconds = queued_seconds


def _queued_seconds() -> float:
    """How long this thread has waited for a core, which is not idle time. Only Linux tells."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    except OSError:
        return 0.0


class TurnLogs:
    """The turns that are logged in one pass of the event loop are written together, in the next."""

    def __init__(self, file: TurnLogFile, journal: EventLog) -> None:
        self.on_error: Callable[[], None] = lambda: None
        self.spare_time = SpareTime()
        self._file = file
        self._journal = journal
        self._unwritten: dict[int, list[bytes]] = {}
        self._snapshots: dict[int, bytes] = {}
        self._deleted: set[int] = set()
        self._scheduled: asyncio.Handle | None = None
        self._error: Exception | None = None
        self._reported: set[str] = set()
        self._has_handed_over = False

    def stored(self) -> dict[int, LogEntry]:
        """The logs that a stop or a crash has left, by episode."""
        return self._file.read()

    def log_for(self, episode: int, source: str, stored: LogEntry | None = None) -> TurnLog:
        return _StoredLog(self, episode, source, stored or LogEntry((), b""))

    def append(self, episode: int, turns: Sequence[bytes], snapshot: bytes) -> None:
        self._unwritten.setdefault(episode, []).extend(turns)
        self._snapshots[episode] = snapshot
        if self._scheduled is None:
            self._schedule_write()

    def delete(self, episodes: Collection[int], *, at_once: bool = False) -> None:
        for episode in episodes:
            self._unwritten.pop(episode, None)
            self._snapshots.pop(episode, None)
            if episode in self._file:
                self._deleted.add(episode)
        if at_once and not self._deleted.isdisjoint(episodes):
            self.write()
        elif self._deleted and self._scheduled is None:
            self._schedule_write()

    async def hand_over(self, episode: int) -> None:
        """Delete a log that a rollout worker is about to take on, since only that worker can revoke it."""
        self.delete([episode])
        self._has_handed_over = True
        await asyncio.sleep(0)  # so that all the episodes of a resume share one flush
        if self._has_handed_over:
            self._has_handed_over = False
            self.write()
            self._file.flush()

    def revoke(self, episode: int, *, keeps_turns: bool) -> None:
        """From when this returns, no resume continues the episode from what has been logged so far."""
        if episode in self._snapshots:
            self._snapshots[episode] = b""
        self._file.revoke(episode, keeps_turns=keeps_turns and episode not in self._deleted)

    def report(self, episode: int, source: str, problem: str) -> None:
        """Once for each source, since a cause tends to hold for many episodes."""
        if source not in self._reported:
            self._reported.add(source)
            message = f"Episode {episode} of {source} can't be continued. {problem}"
            self._journal.event("not_continued", f"{message} logs/tracebacks.log has every such case.")

    def write(self) -> None:
        if self._scheduled:
            self._scheduled.cancel()
            self._scheduled = None
        started = time.thread_time()
        entries = {
            episode: LogEntry(turns, self._snapshots[episode]) for episode, turns in self._unwritten.items()
        }
        deleted = self._deleted
        self._unwritten = {}
        self._snapshots = {}
        self._deleted = set()
        self.raise_if_failed()  # a log with a gap must not grow
        try:
            self._file.write(entries, deleted)
        except Exception as error:
            self._error = error
            raise
        self.spare_time.charge(time.thread_time() - started)

    def raise_if_failed(self) -> None:
        """A write that was scheduled has no caller to raise its error to."""
        if self._error:
            raise self._error

    def _schedule_write(self) -> None:
        self._scheduled = asyncio.get_running_loop().call_soon(self._write_scheduled)

    def _write_scheduled(self) -> None:
        try:
            self.write()
        except Exception:
            self.on_error()


class _StoredLog(TurnLog):
    def __init__(self, logs: TurnLogs, episode: int, source: str, stored: LogEntry) -> None:
        super().__init__(*stored)
        self._logs = logs
        self._episode = episode
        self._source = source

    def has_time(self) -> bool:
        return self._logs.spare_time.is_left()

    def charge(self, seconds: float) -> None:
        self._logs.spare_time.charge(seconds)

    def append(self, turns: Sequence[bytes], snapshot: bytes) -> None:
        super().append(turns, snapshot)
        self._logs.append(self._episode, turns, snapshot)

    def before_side_effects(self, cause: str, *, keeps_turns: bool) -> None:
        super().before_side_effects(cause, keeps_turns=keeps_turns)
        self._logs.revoke(self._episode, keeps_turns=keeps_turns)

    def clear(self) -> None:
        super().clear()
        self._logs.delete([self._episode])

    def report(self, problem: str) -> None:
        self._logs.report(self._episode, self._source, problem)
