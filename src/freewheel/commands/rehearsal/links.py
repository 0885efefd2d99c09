"""Tries one link of a layout within a deadline, and records how that ended."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from freewheel.engines.protocol import EngineLost
from freewheel.errors import InputError, RunError, some_names
from freewheel.monitoring.progress import Progress
from freewheel.monitoring.summary import DISK_ERRORS
from freewheel.monitoring.watchdog import CLOSING_GRACE, LoopGuard
from freewheel.redaction import KNOWN
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.worker import Worker
from freewheel.workers.trainer_supervisor import TrainerSupervisor

Result = TypeVar("Result")
FAULTS = (InputError, RunError, EngineLost, *DISK_ERRORS)
"""What a broken link raises. Anything else is a bug in Freewheel."""


class Link(NamedTuple):
    """One thing that a run depends on."""

    name: str
    advice: str
    """Names the keys that mend it."""


class Caution(str):
    """What a link found, if the run could go on in spite of it."""


@dataclass(frozen=True)
class Outcome:
    """How one link ended."""

    link: str
    status: Literal["ok", "warning", "failed", "skipped"]
    seconds: float = 0.0
    seen: str = ""
    mend: str = ""


@dataclass
class LinkTrials:
    """Once a link has run out of time or lost the trainer, every later one is skipped."""

    timeout: float
    progress: Progress
    guard: LoopGuard
    outcomes: list[Outcome] = field(default_factory=list)
    workers: Callable[[], Sequence[Worker]] = tuple
    _trainer: TrainerSupervisor | None = None
    _supervision: asyncio.Task[None] | None = None
    _is_over: bool = False

    @asynccontextmanager
    async def supervising(self, trainer: TrainerSupervisor) -> AsyncIterator[None]:
        """The trainer's death then fails a link, whose calls would otherwise wait for a replacement."""
        self._trainer = trainer
        self._supervision = asyncio.create_task(trainer.run())
        try:
            yield
        finally:
            self._supervision.cancel()
            await asyncio.gather(self._supervision, return_exceptions=True)

    def expect_end_of(self, activity: str, seconds: float) -> None:
        """A blocked event loop keeps no deadline, as on a hung mount. The guard then ends the process."""
        self.guard.feed(seconds + CLOSING_GRACE, lambda: f"The controller is blocked in: {activity}.")

    async def run(
        self, link: Link, work: Callable[[], Awaitable[str]], *, needs: bool = True, more_seconds: float = 0
    ) -> bool:
        """Whether the link holds. `work` says what it saw. `needs` says whether those that it needs held."""
        if not needs or self._is_over:
            self.outcomes.append(Outcome(link.name, "skipped"))
            return False
        self.progress.status(f"trying: {link.name}")
        seconds = self.timeout + more_seconds
        self.expect_end_of(link.name, seconds)
        started = time.monotonic()
        working = asyncio.ensure_future(work())
        beside = [self._fail_after(seconds), self._fail_with_trainer()]
        status: Literal["ok", "warning", "failed"]
        try:
            await run_concurrently(working, beside=beside)
            seen = working.result()
            status = "warning" if isinstance(seen, Caution) else "ok"
        except FAULTS as fault:
            seen = str(fault)
            status = "failed"
            self._is_over |= self._trainer is not None and self._trainer.group.is_dead
        mend = link.advice if status == "failed" else ""
        self.outcomes.append(Outcome(link.name, status, time.monotonic() - started, KNOWN.hide(seen), mend))
        return status != "failed"

    async def _fail_after(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        self._is_over = True
        silent = [str(worker) for worker in self.workers() if worker.pending_calls]
        waiting = f" No answer came from {some_names(silent)}." if silent else ""
        raise RunError(f"It did not finish within {seconds:g} s (--timeout).{waiting}")

    async def _fail_with_trainer(self) -> None:
        if self._supervision:
            await asyncio.shield(self._supervision)


async def on_each(work: Mapping[str, Awaitable[Result]]) -> dict[str, Result]:
    """Each one's result by its name. All run to their end, so that the error tells of all that failed."""
    results: dict[str, Result] = {}
    faults: dict[str, None] = {}

    async def record(name: str, one: Awaitable[Result]) -> None:
        try:
            results[name] = await one
        except FAULTS as fault:
            faults[str(fault)] = None

    await run_concurrently(*(record(name, one) for name, one in work.items()))
    if faults:
        raise RunError("\n".join(faults))
    return results
