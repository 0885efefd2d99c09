"""Notices a run that is getting nowhere, however alive its parts look."""

import asyncio
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from freewheel.errors import RunError
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.ticks import TICK_SECONDS, wait_until_unchanged
from freewheel.store.journal import Journal

BLOCKED_GRACE = 5.0
CLOSING_GRACE = 60.0
LAST_WORDS_SECONDS = 30.0


class Stalled(RunError):
    """No worker is to blame, so the loops themselves have to start again."""


class LoopGuard:
    """A thread that ends the process when the event loop stops feeding it. Nothing gentler can work then."""

    def __init__(self) -> None:
        self.last_words: Callable[[], str] = lambda: ""
        self._left = float("inf")
        self._over = threading.Event()

    def __enter__(self) -> "LoopGuard":
        threading.Thread(target=self._guard, name="loop guard", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()

    def feed(self, seconds: float) -> None:
        self._left = seconds

    async def keep_fed(self, seconds: float) -> None:
        """For while no watchdog runs."""
        while True:
            self.feed(seconds + CLOSING_GRACE)
            await asyncio.sleep(TICK_SECONDS)

    def _guard(self) -> None:
        while not self._over.wait(TICK_SECONDS):
            self._left -= TICK_SECONDS
            if self._left < 0:
                # On a thread of its own, since what blocks the loop may be the disk.
                speaker = threading.Thread(
                    target=lambda: print(f"error: {self.last_words()}", file=sys.stderr, flush=True)
                )
                speaker.start()
                speaker.join(LAST_WORDS_SECONDS)
                os._exit(1)


@dataclass
class Watchdog:
    """Waits for `progress` to stand still. A worker that owes an answer has a watch of its own."""

    seconds: float
    progress: Callable[[], object]
    is_a_worker_asked: Callable[[], bool]
    time_for_episodes: Callable[[], float]
    """How long the episodes that are running may yet take, or 0 if there are none."""
    report: Callable[[str], Awaitable[None]]
    guard: LoopGuard
    journal: Journal

    async def run(self) -> None:
        try:
            await run_concurrently(self._watch(), beside=[self._tick()])
        finally:
            self.guard.feed(self.seconds + CLOSING_GRACE)

    async def _tick(self) -> None:
        while self.journal.write_error is None:
            self.guard.feed(self.seconds + BLOCKED_GRACE)
            await asyncio.sleep(TICK_SECONDS)
        raise self.journal.write_error

    async def _watch(self) -> None:
        while True:
            await wait_until_unchanged(self.progress, self.seconds)
            if self.is_a_worker_asked():
                continue
            account = f"The run has made no progress for {self.seconds:g} s."
            stuck_at = self.progress()
            allowed = self.time_for_episodes()
            if allowed:
                await self.report(
                    f"{account} Its episodes wait for their environments, until episode_timeout."
                )
                while allowed + self.seconds > 0 and self.progress() == stuck_at:
                    await asyncio.sleep(TICK_SECONDS)
                    allowed -= TICK_SECONDS
            if self.progress() == stuck_at:
                await self.report(account)
                raise Stalled(account)
