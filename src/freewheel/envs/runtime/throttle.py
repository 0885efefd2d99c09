"""Limits on how many tool calls run at once, and on how fast they start."""

import asyncio


class Throttle:
    """Use it with `async with`. Calls go in the order in which they came."""

    def __init__(self, concurrency: int | None, rate: float | None) -> None:
        self._places = asyncio.Semaphore(concurrency) if concurrency else None
        self._gap = 1 / rate if rate else 0.0
        self._turn, self._next_start = asyncio.Lock(), 0.0

    async def __aenter__(self) -> None:
        if self._places:
            await self._places.acquire()
        try:
            if self._gap:
                async with self._turn:
                    clock = asyncio.get_running_loop().time
                    await asyncio.sleep(self._next_start - clock())
                    self._next_start = clock() + self._gap
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        if self._places:
            self._places.release()
