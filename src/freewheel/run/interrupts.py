"""Runs the controller's event loop so that Ctrl-C and SIGTERM let it tidy up."""

import asyncio
import gc
import os
import signal
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


def run_interruptibly(main: Coroutine[Any, Any, Result]) -> Result:
    """A signal cancels `main`. When that has unwound, KeyboardInterrupt is raised."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(main)
    asked = False

    def run() -> Result:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(asyncio.wait_for(task, None))

    def cancel(number: int, _: object) -> None:
        nonlocal asked
        if asked or loop.is_closed():
            raise KeyboardInterrupt  # the second time, also when blocking code holds the loop
        asked = True
        if number == signal.SIGINT and os.isatty(2):
            os.write(2, b"\nStopping. Press Ctrl-C again to stop at once.\n")
        loop.call_soon_threadsafe(task.cancel)

    on_main_thread = threading.current_thread() is threading.main_thread()
    signals = [signal.SIGINT, signal.SIGTERM] if on_main_thread else []
    if on_main_thread and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signals.append(signal.SIGHUP)
    handlers = {number: signal.signal(number, cancel) for number in signals}
    thresholds = gc.get_threshold()
    # Thousands of live episodes make each collection slow, and at the default of 700 they are constant.
    gc.set_threshold(max(thresholds[0], 50_000), *thresholds[1:])
    try:
        if not _inside_event_loop():
            return run()
        with ThreadPoolExecutor(1) as thread:  # as in a notebook, whose own loop holds this thread
            return thread.submit(run).result()
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:
        gc.set_threshold(*thresholds)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _inside_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
