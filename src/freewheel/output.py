"""Standard output and error that can't stop a run, even when they are closed, full or not being read."""

import io
import os
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

from freewheel.redaction import KNOWN

WAIT_SECONDS = 1.0


class _LossyWriter(io.RawIOBase):
    """Drops what can't be written: to a closed pipe or terminal, a full disk, or a reader that has paused."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._is_stalled = False

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        rest = bytes(data)
        try:
            while rest and self._is_writable():
                written = os.write(self._descriptor, rest[: select.PIPE_BUF])
                rest = rest[written:]
        except BrokenPipeError:
            _redirect_to_null(self._descriptor)  # or a program that a tool starts would die of SIGPIPE
        except OSError:
            pass
        return len(data)

    def _is_writable(self) -> bool:
        _, ready, _ = select.select([], [self._descriptor], [], 0 if self._is_stalled else WAIT_SECONDS)
        self._is_stalled = not ready
        return bool(ready)


class _RedactingStream(io.TextIOWrapper):
    """Hides known secrets in whatever is printed."""

    def write(self, text: str) -> int:
        super().write(KNOWN.hide(text))
        return len(text)


@contextmanager
def unfailing_output() -> Iterator[None]:
    """During the block, printing never raises, never waits for long, and shows no known secret.

    A stream that the caller has replaced, as a notebook does, stays as it is.
    """
    replaced = {}
    for number, name in enumerate(("stdout", "stderr"), start=1):
        stream = getattr(sys, name)
        if stream is getattr(sys, f"__{name}__"):
            replaced[name] = stream
            setattr(sys, name, _wrap_stream(number, stream))
    try:
        yield
    finally:
        for name, stream in replaced.items():
            getattr(sys, name).flush()
            setattr(sys, name, stream)


@contextmanager
def stdout_reserved(is_reserved: bool) -> Iterator[None]:
    """Sends what the block prints to standard error, so that a report in JSON can follow it alone.

    That includes what users' code prints, and the programs that it starts.
    """
    if not is_reserved:
        yield
        return
    with unfailing_output():
        original = os.dup(1)
        os.dup2(2, 1)
        try:
            with redirect_stdout(sys.stderr):
                yield
        finally:
            os.dup2(original, 1)
            os.close(original)


def _fill_closed_descriptors() -> None:
    """Otherwise the next file to be opened takes the number, and gets what is printed."""
    for number in range(3):
        try:
            os.fstat(number)
        except OSError:
            _redirect_to_null(number)


def _wrap_stream(number: int, stream: Any) -> _RedactingStream:
    _fill_closed_descriptors()
    with suppress(AttributeError, OSError, ValueError):  # it is None if the process started without it
        stream.flush()
    buffer = io.BufferedWriter(_LossyWriter(number))
    return _RedactingStream(
        buffer, getattr(stream, "encoding", "utf-8"), "backslashreplace", line_buffering=True
    )


def _redirect_to_null(number: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    if null == number:
        os.set_inheritable(number, True)
    else:
        os.dup2(null, number)
        os.close(null)
