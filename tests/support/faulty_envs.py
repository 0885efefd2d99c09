"""Environments that misbehave in workers."""

import asyncio
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import freewheel as fw


class FaultyTools(fw.Env):
    """Its tools log what they did in the folder of its options."""

    @classmethod
    def setup(cls, options):
        folder = Path(options["folder"])
        if (folder / "no-setup").exists():
            raise OSError("the database is down")
        while (folder / "slow-setup").exists():
            time.sleep(1000)
        yield folder
        (folder / f"left-{os.getpid()}").touch()

    def reset(self, task):
        return task["question"]

    @fw.tool
    def pid(self) -> int:
        self.touch("pid")
        self.add_reward(0.5)
        self.info["odd"] = {1, 2}
        return os.getpid()

    @fw.tool(idempotent=True)
    def spin(self) -> None:
        child = subprocess.Popen(["sleep", "1000"])
        (self.shared / f"spinner-{os.getpid()}-{child.pid}").touch()
        while True:
            pass

    @fw.tool
    async def block(self) -> None:
        time.sleep(1000)

    @fw.tool
    async def linger(self) -> None:
        await asyncio.sleep(1000)

    @fw.tool
    async def stubborn(self) -> None:
        (self.shared / f"stubborn-{os.getpid()}").touch()
        while True:
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(1000)

    @fw.tool
    def die(self) -> None:
        os._exit(1)

    @fw.tool(timeout=60)
    def wait(self, name: str) -> str:
        """Waits for ever in its first worker, and not at all in a later one."""
        marker = self.shared / f"waiter-{name}"
        if not marker.exists():
            marker.touch()
            time.sleep(1000)
        return "through"

    @fw.tool(timeout=60)
    def gated(self) -> int:
        (self.shared / "entered").touch()
        while not (self.shared / "gate").exists():
            time.sleep(0.01)
        return os.getpid()

    def reward(self, episode):
        return len(episode.messages)
