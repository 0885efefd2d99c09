"""Fails the workers that have gone silent or stalled, which no closed socket would reveal."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from freewheel.records import Span
from freewheel.runtime.server import HEARTBEAT_SECONDS
from freewheel.runtime.worker import Worker, WorkerDied

HEARTBEATS_A_SECOND = 64
"""From all workers together. On Ray each one costs the controller about a millisecond."""
HEARTBEATS_IN_TIMEOUT = 6


class WorkerWatcher:
    """Watches each worker until it dies. It outlives a run's attempts, which subscribe to it in turn."""

    def __init__(self, stall_seconds: float) -> None:
        self._stall_seconds = stall_seconds
        self._on_spans: Callable[[str, list[Span]], None] = lambda name, spans: None
        self._on_stall: Callable[[str], Awaitable[None]] = lambda message: asyncio.sleep(0)
        self._tasks: set[asyncio.Task[None]] = set()

    def subscribe(
        self, on_spans: Callable[[str, list[Span]], None], on_stall: Callable[[str], Awaitable[None]]
    ) -> None:
        """In place of the last subscriber. `on_stall` is awaited while the stalled worker is still alive."""
        self._on_spans = on_spans
        self._on_stall = on_stall

    def watch(self, worker: Worker, heartbeat_timeout: float, workers: int = 1) -> None:
        """`workers` is how many the run has."""
        longest = min(heartbeat_timeout, self._stall_seconds) / HEARTBEATS_IN_TIMEOUT
        worker.pace_heartbeats(max(HEARTBEAT_SECONDS, min(workers / HEARTBEATS_A_SECOND, longest)))
        worker.on_spans = lambda spans: self._on_spans(worker.name, spans)
        self._run_while_alive(worker, self._fail_on_silence(worker, heartbeat_timeout))
        self._run_while_alive(worker, self._fail_on_stall(worker))

    def _run_while_alive(self, worker: Worker, check: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(check)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        worker.death.add_done_callback(lambda _: task.cancel())

    async def _fail_on_silence(self, worker: Worker, seconds: float) -> None:
        await worker.wait_for_silence(seconds)
        worker.fail(WorkerDied(f"The {worker.name} gave no sign of life for {seconds:g} s."))

    async def _fail_on_stall(self, worker: Worker) -> None:
        await worker.wait_for_stall(self._stall_seconds)
        message = f"The {worker.name} made no progress for {self._stall_seconds:g} s (health.stall_seconds)."
        try:
            await self._on_stall(message)
        finally:
            worker.fail(WorkerDied(message))
