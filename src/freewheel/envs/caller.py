"""Calls users' code from the event loop, so that code that blocks holds up nothing else."""

import asyncio
import inspect
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any


class Caller:
    """Awaits `async` functions, and runs plain ones on one thread of its own, started on first need.

    One thread for all of an episode's calls keeps thread-bound objects, such as a SQLite connection,
    usable. It is a daemon, unlike an executor's threads, so a call that hangs can't block the exit.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] | None = None

    @property
    def has_thread(self) -> bool:
        return self._jobs is not None

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            try:
                return await function(*args, **kwargs)
            except SystemExit as error:
                raise RuntimeError("it called sys.exit()") from error
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            threading.Thread(target=_work, args=(self._jobs,), daemon=True).start()
        future: Future[Any] = Future()
        self._jobs.put((partial(function, *args, **kwargs), future))
        try:
            result = await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if future.running():
                self.release()  # the thread may never come back, and `close` still has to run
            raise
        return await result if inspect.isawaitable(result) else result

    def release(self) -> None:
        """Let the thread end once it is free. A later call starts another."""
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None


def _work(jobs: "queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]") -> None:
    while job := jobs.get():
        function, future = job
        if not future.set_running_or_notify_cancel():
            continue
        try:
            result = function()
        except BaseException as error:
            # asyncio can't carry StopIteration, and SystemExit would end the whole run.
            if isinstance(error, StopIteration) or not isinstance(error, Exception):
                error = RuntimeError(f"it raised {error!r}").with_traceback(error.__traceback__)
            future.set_exception(error)
        else:
            future.set_result(result)
