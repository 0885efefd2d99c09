"""Runs coroutines side by side without leaving one behind."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any


async def run_concurrently(*work: Awaitable[Any], beside: Sequence[Awaitable[Any]] = ()) -> None:
    """Wait for all of `work` while `beside` runs too. The first error in either ends both and is raised.

    Unlike a TaskGroup this raises the error itself, not a group with all the errors that followed from it.
    """
    needed = set(map(asyncio.ensure_future, work))
    pending = needed | set(map(asyncio.ensure_future, beside))
    everything = list(pending)
    try:
        while needed & pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
    finally:
        for task in everything:
            task.cancel()
        await asyncio.gather(*everything, return_exceptions=True)
