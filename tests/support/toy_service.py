"""A small service, for tests of the runtime itself."""

import asyncio
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from freewheel.errors import InputError
from freewheel.runtime.service import Callback, Service, ServiceType
from freewheel.runtime.spans import activity

from support.waiting import eventually


class ToyService(Service):
    """Has a call for each way in which a real service can answer, block or fail."""

    def __init__(self, on_event: Callback[[str]] | None = None) -> None:
        self._on_event = on_event
        self._received = []
        self._steps_left = 0

    @property
    def busy(self):
        return self._steps_left > 0

    def work(self):
        self._steps_left -= 1
        self._received.append("step")

    async def add_steps(self, count):
        self._steps_left += count

    async def append(self, item):
        self._received.append(item)
        return list(self._received)

    async def wait_for_release(self):
        self._released = asyncio.Future()
        return await self._released

    async def skipped_seconds(self):
        return time.monotonic() - asyncio.get_running_loop().time()

    async def release(self):
        self._released.set_result("released")

    @activity("blocking")
    async def block_until(self, path: Path):
        eventually(path.exists)

    def wait_in_thread(self, path: Path) -> Future[bool]:
        return ThreadPoolExecutor(1).submit(eventually, path.exists)

    async def notify_and_exit(self, text):
        self._on_event(text)
        os._exit(1)

    async def execute(self, code):
        exec(code, {})

    async def crash(self):
        raise ValueError("no such luck")

    async def refuse(self):
        raise InputError("Name a model.")


TOY = ServiceType("support.toy_service:ToyService")
