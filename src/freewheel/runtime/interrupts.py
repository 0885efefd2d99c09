"""Runs the controller's event loop so that Ctrl-C and SIGTERM let it tidy up."""

import asyncio
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from freewheel.errors import InputError, RunError
from freewheel.output import unfailing_output
from freewheel.redaction import KNOWN

Result = TypeVar("Result")
BLOCKED_SECONDS = 1.0
DUPLICATE_SIGNAL_SECONDS = 0.2
"""A wrapper such as `timeout` passes on a signal that its whole group got, which is still one request."""
YOUNG_OBJECTS = 50_000
"""Thousands of live episodes make each collection slow, and at the default of 700 they are constant."""


def run_interruptibly(main: Coroutine[Any, Any, Result]) -> Result:
    """A signal cancels `main`. When that has unwound, KeyboardInterrupt is raised."""
    with unfailing_output():
        try:
            return _run(main)
        except (InputError, RunError) as error:
            error.args = (KNOWN.hide(str(error)),)  # a caller's traceback shows it
            raise


def _run(main: Coroutine[Any, Any, Result]) -> Result:
    loop = asyncio.new_event_loop()
    task = loop.create_task(main)
    asked_at: float | None = None
    is_unanswered = False

    def run() -> Result:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(asyncio.wait_for(task, None))

    def cancel(number: int, is_first: bool) -> None:
        nonlocal is_unanswered
        is_unanswered = False
        if is_first and number == signal.SIGINT and os.isatty(2):
            print("\nStopping. Press Ctrl-C again to stop at once.", file=sys.stderr)
        task.cancel()

    def remind() -> None:
        if is_unanswered:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    reminder = threading.Timer(BLOCKED_SECONDS, remind)

    def on_signal(number: int, _: object) -> None:
        nonlocal asked_at, is_unanswered
        if asked_at is not None:
            if number == signal.SIGHUP or time.monotonic() - asked_at < DUPLICATE_SIGNAL_SECONDS:
                return
            # Tasks are now cut off in the middle of tidying up, so what they raise is not worth reporting.
            loop.set_exception_handler(lambda *_: None)
            if not reminder.ident:
                reminder.start()
        if is_unanswered or loop.is_closed():
            raise KeyboardInterrupt  # blocking code holds the loop
        is_unanswered = True
        loop.call_soon_threadsafe(cancel, number, asked_at is None)
        asked_at = time.monotonic()

    on_main_thread = threading.current_thread() is threading.main_thread()
    signals = [signal.SIGINT, signal.SIGTERM] if on_main_thread else []
    if on_main_thread and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signals.append(signal.SIGHUP)
    handlers = {number: signal.signal(number, on_signal) for number in signals}
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], YOUNG_OBJECTS), *thresholds[1:])
    try:
        if not _inside_event_loop():
            return run()
        with ThreadPoolExecutor(1) as thread:  # as in a notebook, whose own loop holds this thread
            return thread.submit(run).result()
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:
        reminder.cancel()
        gc.set_threshold(*thresholds)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _inside_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
