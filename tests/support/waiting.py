"""Waits for a condition, so that no test depends on how fast the machine is."""

import asyncio
import time

TIMEOUT = 120


def eventually(condition, seconds=TIMEOUT):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        found = condition()
        if found:
            return found
        time.sleep(0.03)
    raise AssertionError("it never happened")


async def until(condition):
    """The same, while the event loop runs."""
    async with asyncio.timeout(TIMEOUT):
        while True:
            found = condition()
            if found:
                return found
            await asyncio.sleep(0.01)
