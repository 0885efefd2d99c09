"""Time-outs that count ticks of the event loop, so that a pause of the whole run doesn't set them off."""

import asyncio
from collections.abc import Callable

TICK_SECONDS = 0.25


async def wait_until_unchanged(read: Callable[[], object], seconds: float) -> None:
    """Return once `read()` has kept one value for so long."""
    previous = read()
    unchanged_seconds = 0.0
    while unchanged_seconds <= seconds:
        await asyncio.sleep(TICK_SECONDS)
        current = read()
        unchanged_seconds = unchanged_seconds + TICK_SECONDS if current == previous else 0.0
        previous = current


async def sleep_in_ticks(seconds: float) -> None:
    await wait_until_unchanged(lambda: None, seconds)
