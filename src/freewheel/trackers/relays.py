"""Runs each tracker in a process of its own. If that crashes or hangs, the run only logs an event."""

import asyncio
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from freewheel.config.sections.trackers import TrackerSettings
from freewheel.extras import check_extra
from freewheel.runtime.process_tree import kill_group
from freewheel.store.folder import RunFolder

FIRST_RETRY_SECONDS = 30.0
LAST_SECONDS = 30.0
"""How long a tracker gets to copy the last rows once the run is over."""


def chosen_trackers(settings: TrackerSettings) -> list[str]:
    """Each is also the name of its library and of its extra. Raises if one isn't installed."""
    names = [name for name, setting in settings if setting]
    for name in names:
        check_extra(name, name, f"trackers.{name}")
    return names


@asynccontextmanager
async def relaying(
    names: list[str], folder: RunFolder, on_failure: Callable[[str], None]
) -> AsyncIterator[None]:
    """On the way out it waits for the trackers to take the last rows, but not for long."""
    is_over = asyncio.Event()
    relays = [asyncio.create_task(_Relay(name, folder, on_failure, is_over).supervise()) for name in names]
    try:
        yield
    finally:
        is_over.set()
        await asyncio.gather(*relays)


class _Relay:
    """Keeps one tracker's process running until the run is over."""

    def __init__(
        self, name: str, folder: RunFolder, on_failure: Callable[[str], None], is_over: asyncio.Event
    ) -> None:
        self._name = name
        self._folder = folder
        self._on_failure = on_failure
        self._is_over = is_over
        self._log = folder.trackers / f"{name}.log"

    async def supervise(self) -> None:
        """A tracker that fails is restarted with a growing pause, and once more when the run ends."""
        pause = FIRST_RETRY_SECONDS
        reported = None
        while True:
            problem = await self._run_process()
            if problem is None:
                return
            if problem != reported:
                self._on_failure(
                    f"The tracker {self._name} {problem}. The run is not affected. See {self._log}."
                )
                reported = problem
            if self._is_over.is_set():
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_over.wait(), pause)
            pause *= 2

    async def _run_process(self) -> str | None:
        """What went wrong, if anything."""
        command = ["-P", "-m", "freewheel.trackers.copier", self._name, str(self._folder.path)]
        try:
            self._folder.trackers.mkdir(exist_ok=True)
            with self._log.open("wb") as log:
                # In a session of its own, so that Ctrl-C doesn't cut it off before the run's last rows.
                process = await asyncio.create_subprocess_exec(
                    sys.executable,
                    *command,
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        except OSError as error:
            return f"could not be started: {error}"
        exited = asyncio.create_task(process.wait())
        is_over = asyncio.create_task(self._is_over.wait())
        try:
            await asyncio.wait([exited, is_over], return_when=asyncio.FIRST_COMPLETED)
            assert process.stdin is not None
            process.stdin.close()
            await asyncio.wait([exited], timeout=LAST_SECONDS)
            status = process.returncode
        finally:
            is_over.cancel()
            kill_group(process.pid)  # its library's helpers go with it
            await exited
        if status is None:
            return f"had not taken the last rows after {LAST_SECONDS:g} s"
        return None if status == 0 else f"failed: {self._last_error(status)}"

    def _last_error(self, status: int) -> str:
        with suppress(OSError, IndexError):
            if status > 0:
                return self._log.read_text(errors="replace").strip().splitlines()[-1][:300].rstrip(".")
        return f"it ended with status {status}"
