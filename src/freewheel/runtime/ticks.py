"""Time-outs that count ticks of the event loop, so that a pause of the whole run doesn't set them off."""

import asyncio
import math
import time
from collections.abc import Callable

TICK_SECONDS = 0.25
MOST_TICKS = 60
"""A long time-out takes longer ticks, since a controller may be watching hundreds of workers."""


class PausableLoop(asyncio.SelectorEventLoop):
    """A worker's event loop. Its clock can leave out the time for which the process was paused."""

    def __init__(self) -> None:
        self._longest_gap = math.inf
        self._read_at = time.monotonic()
        self._skipped_seconds = 0.0
        super().__init__()

    def time(self) -> float:
        now = time.monotonic()
        gap = now - self._read_at
        if gap > self._longest_gap:
            self._skipped_seconds += gap - self._longest_gap
        self._read_at = now
        return now - self._skipped_seconds

    def skip_pauses(self) -> None:
        """A process can't see that it was stopped. So from now on, any long gap between ticks is a pause."""
        self._tick()
        self._longest_gap = 2 * TICK_SECONDS

    def _tick(self) -> None:
        self.call_later(TICK_SECONDS, self._tick)


async def wait_until_unchanged(
    read: Callable[[], object], seconds: float, *, is_paused: Callable[[], bool] = lambda: False
) -> None:
    """Return once `read()` has kept one value for so long, without the time during which `is_paused()`."""
    tick = max(TICK_SECONDS, seconds / MOST_TICKS)
    previous = read()
    unchanged_seconds = 0.0
    while unchanged_seconds <= seconds:
        await asyncio.sleep(tick)
        current = read()
        if current != previous:
            unchanged_seconds = 0.0
        elif not is_paused():
            unchanged_seconds += tick
        previous = current


async def sleep_in_ticks(seconds: float) -> None:
    await wait_until_unchanged(lambda: None, seconds)
