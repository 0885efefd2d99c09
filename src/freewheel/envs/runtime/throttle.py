"""Limits on how many tool calls run at once, and on how fast they start."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol


class Slots(Protocol):
    """A semaphore, which may be in another process."""

    async def acquire(self) -> object: ...

    def release(self) -> None: ...


class Slot:
    """One call's share of `tools.concurrency`, which it can give up while it waits for the controller."""

    def __init__(self, slots: Slots | None) -> None:
        self._slots = slots
        self._is_held = False
        self._taking_back: asyncio.Task[None] | None = None

    async def take(self) -> None:
        if self._slots and not self._is_held:
            await self._slots.acquire()
            self._is_held = True

    async def take_back(self) -> None:
        """Also returns if the slot is given up meanwhile."""
        self._taking_back = self._taking_back or asyncio.create_task(self.take())
        await asyncio.wait([self._taking_back])

    def give_up(self) -> None:
        if self._taking_back:
            self._taking_back.cancel()
            self._taking_back = None
        if self._slots and self._is_held:
            self._slots.release()
            self._is_held = False


class Throttle:
    """Shared by all episodes of an environment. Calls go in the order they came."""

    def __init__(self, concurrency: int | None, rate: float | None) -> None:
        self.slots: Slots | None = asyncio.Semaphore(concurrency) if concurrency else None
        self._interval = 1 / rate if rate else 0.0
        self._starting = asyncio.Lock()
        self._next_start = 0.0

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[Slot]:
        slot = Slot(self.slots)
        try:
            await slot.take()
            if self._interval:
                await self.keep_to_rate()
            yield slot
        finally:
            slot.give_up()

    async def keep_to_rate(self) -> None:
        """Returns when the next call may start."""
        async with self._starting:
            clock = asyncio.get_running_loop().time
            await asyncio.sleep(self._next_start - clock())
            self._next_start = clock() + self._interval
