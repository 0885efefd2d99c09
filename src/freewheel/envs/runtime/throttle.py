"""Limits on how many tool calls run at once, and on how fast they start."""

import asyncio


class Throttle:
    """Shared by all episodes of an environment. Use it with `async with`. Calls go in the order they came."""

    def __init__(self, concurrency: int | None, rate: float | None) -> None:
        self._slots = asyncio.Semaphore(concurrency) if concurrency else None
        self._interval = 1 / rate if rate else 0.0
        self._starting = asyncio.Lock()
        self._next_start = 0.0

    async def __aenter__(self) -> None:
        if self._slots:
            await self._slots.acquire()
        try:
            if self._interval:
                async with self._starting:
                    clock = asyncio.get_running_loop().time
                    await asyncio.sleep(self._next_start - clock())
                    self._next_start = clock() + self._interval
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        if self._slots:
            self._slots.release()
