"""Notices a run that is getting nowhere, however alive its parts look."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass

from freewheel.errors import RunError
from freewheel.monitoring.run_status import RunStatus
from freewheel.monitoring.stall_report import StallReporter
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.ticks import TICK_SECONDS, wait_until_unchanged
from freewheel.store.journal import Journal

BLOCKED_GRACE = 5.0
CLOSING_GRACE = 60.0
REPORT_SECONDS = 30.0


class Stalled(RunError):
    """No worker is to blame, so the loops themselves have to start again."""


class LoopGuard:
    """A thread that ends the process when the event loop stops feeding it. Nothing gentler can work then."""

    def __init__(self) -> None:
        self._seconds_left = float("inf")
        self._report: Callable[[], str] = lambda: ""
        self._over = threading.Event()

    def __enter__(self) -> "LoopGuard":
        threading.Thread(target=self._guard, name="loop guard", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()

    def feed(self, seconds: float, report: Callable[[], str]) -> None:
        """Unless it is fed again within `seconds`, it prints what `report` returns and exits."""
        self._report = report
        self._seconds_left = seconds

    async def keep_fed(self, seconds: float) -> None:
        """Keep postponing the deadline while no watchdog runs, as when the workers restart."""
        while True:
            self._seconds_left = seconds + CLOSING_GRACE
            await asyncio.sleep(TICK_SECONDS)

    def _guard(self) -> None:
        while not self._over.wait(TICK_SECONDS):
            self._seconds_left -= TICK_SECONDS
            if self._seconds_left < 0:
                # On a thread of its own, since what blocks the loop may be the disk.
                reporting = threading.Thread(target=self._print_report)
                reporting.start()
                reporting.join(REPORT_SECONDS)
                os._exit(1)

    def _print_report(self) -> None:
        print(f"error: {self._report()}", file=sys.stderr, flush=True)


@dataclass
class Watchdog:
    """Raises `Stalled` when the whole run stands still. `WorkerWatcher` covers a call that a worker is in."""

    seconds: float
    status: RunStatus
    stalls: StallReporter
    guard: LoopGuard
    journal: Journal

    async def run(self) -> None:
        try:
            await run_concurrently(self._watch(), beside=[self._tick()])
        finally:
            self.guard.feed(self.seconds + CLOSING_GRACE, self.stalls.report_blocked_loop)

    async def _tick(self) -> None:
        while self.journal.write_error is None:
            self.guard.feed(self.seconds + BLOCKED_GRACE, self.stalls.report_blocked_loop)
            await asyncio.sleep(TICK_SECONDS)
        raise self.journal.write_error

    async def _watch(self) -> None:
        status = self.status
        while True:
            await wait_until_unchanged(status.progress, self.seconds)
            if status.is_waiting_for_worker():
                continue
            message = f"The run has made no progress for {self.seconds:g} s."
            stuck_at = status.progress()
            allowed = status.time_for_episodes()
            if allowed:
                await self.stalls.report(
                    f"{message} Its episodes wait for their environments, until episode_timeout."
                )
                while allowed + self.seconds > 0 and status.progress() == stuck_at:
                    await asyncio.sleep(TICK_SECONDS)
                    allowed -= TICK_SECONDS
            if status.progress() == stuck_at:
                await self.stalls.report(message)
                raise Stalled(message)
