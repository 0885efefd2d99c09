"""Gives each tracker a process of its own. However that crashes or hangs, the run only hears of it."""

import asyncio
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from freewheel.config.sections.trackers import TrackerSettings
from freewheel.extras import need_installed
from freewheel.runtime.process_tree import kill_group
from freewheel.store.folder import RunFolder

FIRST_RETRY_SECONDS, LAST_SECONDS = 30.0, 30.0


def chosen_trackers(settings: TrackerSettings) -> list[str]:
    """Each is also the name of its library and of its extra. Raises if one isn't installed."""
    names = [name for name, setting in settings if setting]
    for name in names:
        need_installed(name, name, f"trackers.{name}")
    return names


@asynccontextmanager
async def relaying(
    names: list[str], folder: RunFolder, on_failure: Callable[[str], None]
) -> AsyncIterator[None]:
    """On the way out it waits for the trackers to take the last rows, but not for long."""
    is_over = asyncio.Event()
    relays = [asyncio.create_task(_Relay(name, folder, on_failure, is_over).keep_up()) for name in names]
    try:
        yield
    finally:
        is_over.set()
        await asyncio.gather(*relays)


class _Relay:
    def __init__(
        self, name: str, folder: RunFolder, on_failure: Callable[[str], None], is_over: asyncio.Event
    ) -> None:
        self._name, self._folder, self._on_failure, self._is_over = name, folder, on_failure, is_over
        self._log = folder.trackers / f"{name}.log"

    async def keep_up(self) -> None:
        """One that fails is started again, ever more rarely and once more at the end, and then catches up."""
        pause, reported = FIRST_RETRY_SECONDS, None
        while problem := await self._attempt():
            if problem != reported:
                self._on_failure(
                    f"The tracker {self._name} {problem}. That does the run no harm. See {self._log}."
                )
            if self._is_over.is_set():
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_over.wait(), pause)
            pause, reported = 2 * pause, problem

    async def _attempt(self) -> str | None:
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
        exited, is_over = asyncio.create_task(process.wait()), asyncio.create_task(self._is_over.wait())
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
        return None if status == 0 else f"failed: {self._last_words(status)}"

    def _last_words(self, status: int) -> str:
        with suppress(OSError, IndexError):
            if status > 0:
                return self._log.read_text(errors="replace").strip().splitlines()[-1][:300].rstrip(".")
        return f"it ended with status {status}"
