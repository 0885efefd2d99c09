"""Writes down what a stalled run was waiting for, and where each of its parts stood."""

import asyncio
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from freewheel.monitoring.run_status import RunStatus
from freewheel.monitoring.summary import record_failure
from freewheel.redaction import KNOWN
from freewheel.store.run_store import RunStore
from freewheel.workers.manager import WorkerManager

KEPT_REPORTS = 20


class Pool(Protocol):
    """Workers that the manager didn't start: an environment's, or the rollout workers."""

    async def stacks(self) -> dict[str, str]: ...


class StallReporter:
    """Collects the stacks of every process while the stalled part is still alive."""

    def __init__(
        self,
        status: RunStatus,
        run_store: RunStore,
        manager: WorkerManager,
        pools: Sequence[Pool],
        stall_seconds: float,
    ) -> None:
        self._status = status
        self._run_store = run_store
        self._manager = manager
        self._pools = pools
        self._stall_seconds = stall_seconds

    async def report(self, message: str) -> None:
        waits = self._waits()
        stacks = _task_stacks() | _thread_stacks()
        stacks |= await self._manager.stacks()
        for pool in self._pools:
            stacks |= await pool.stacks()
        with suppress(OSError):  # the event still says what each part waits for
            path = _write_report(self._run_store.folder.stalls, message, waits, stacks)
            message += f" The stacks are in {path}."
        self._run_store.journal.event("stall", f"{message} {waits[0]}", waits=waits)

    def report_blocked_loop(self) -> str:
        """Called from another thread, just before the process is ended. Returns the error to print."""
        run_store = self._run_store
        message = (
            f"The controller was blocked for over {self._stall_seconds:g} s. "
            "An environment with tools.workers = 0 runs in it, and must never block."
        )
        path = _write_report(run_store.folder.stalls, message, self._waits(), _thread_stacks())
        message += f" The stacks are in {path}."
        run_store.journal.on_event.clear()  # the listeners belong to the event loop's thread
        if not run_store.folder.summary.exists():
            record_failure(run_store, self._status.summary_details(), message)
        return message

    def _waits(self) -> list[str]:
        waits = self._status.waits()
        for worker in self._manager.workers:
            calls = ", ".join(f"{count} of {method}" for method, count in worker.pending_calls.items())
            last_heard = f"The {worker.name} was last heard {worker.silence:.0f} s ago."
            waits.append(f"{last_heard} Its pending calls: {calls or 'none'}.")
        return waits


def _write_report(folder: Path, message: str, waits: list[str], stacks: Mapping[str, str]) -> Path:
    folder.mkdir(exist_ok=True)
    numbers = sorted(int(path.stem) for path in folder.glob("*.txt") if path.stem.isdecimal())
    for number in numbers[: 1 - KEPT_REPORTS]:
        (folder / f"{number}.txt").unlink()
    path = folder / f"{max(numbers, default=0) + 1}.txt"
    sections = [
        message,
        "\n".join(waits),
        *(f"== {title} ==\n{text.rstrip()}" for title, text in stacks.items()),
    ]
    path.write_text(KNOWN.hide("\n\n".join(sections)) + "\n", encoding="utf-8", errors="replace")
    return path


def _task_stacks() -> dict[str, str]:
    """Tasks that stand at the same place, as episodes do by the thousand, are listed once."""
    places = Counter(_awaits(task.get_coro()) for task in asyncio.all_tasks())
    return {
        "The controller's tasks": "\n".join(f"{count} at:\n{place}" for place, count in places.most_common())
    }


def _thread_stacks() -> dict[str, str]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    places = Counter(
        (names.get(ident, "").rstrip("0123456789"), "".join(traceback.format_stack(frame)))
        for ident, frame in sys._current_frames().items()
    )
    listing = (f"{count} of {name} at:\n{place}" for (name, place), count in places.items())
    return {"The controller's threads": "\n".join(listing)}


def _awaits(coroutine: Any) -> str:
    lines = []
    while getattr(coroutine, "cr_frame", None):
        frame = coroutine.cr_frame
        lines.append(
            f'  File "{frame.f_code.co_filename}", line {frame.f_lineno}, in {frame.f_code.co_qualname}\n'
        )
        coroutine = coroutine.cr_await
    return "".join(lines)
