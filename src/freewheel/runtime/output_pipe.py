"""The pipe that stands in for a worker's standard output and error."""

import asyncio
import codecs
import os
from collections.abc import Callable

READ_BYTES = 2**16
MAX_LINE_CHARACTERS = 2**16
LAST_READS = 16
"""Enough to empty a pipe. A program that outlives its worker may keep filling it."""


class OutputPipe:
    """Passes on whole lines. It also gets what C libraries and the worker's child processes write."""

    def __init__(self) -> None:
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        self.is_closed = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._on_lines: Callable[[str], None] = lambda text: None
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._unfinished = ""

    def follow(self, on_lines: Callable[[str], None]) -> None:
        """Call it once the process has its own copy of `writer`."""
        os.close(self.writer)
        self._on_lines = on_lines
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._reader, self._read)

    def drain(self) -> None:
        """Pass on now what has been written, so that a worker's last words come before its error."""
        for _ in range(LAST_READS):
            if not self._read():
                break
        self._finish_line()

    def close(self) -> None:
        if self._loop is None and not self.is_closed:
            os.close(self.writer)
        self.drain()
        self._close_reader()

    def _read(self) -> bool:
        """Returns whether there may be more."""
        if self.is_closed:
            return False
        try:
            data = os.read(self._reader, READ_BYTES)
        except BlockingIOError:
            return False
        text = self._unfinished + self._decoder.decode(data, final=not data)
        # A carriage return at the very end may be half of a line break.
        end = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1
        self._unfinished = text[end:]
        if end:
            self._on_lines(text[:end])
        if not data or len(self._unfinished) > MAX_LINE_CHARACTERS:
            self._finish_line()
        if not data:
            self._close_reader()
        return bool(data)

    def _finish_line(self) -> None:
        text = self._unfinished
        self._unfinished = ""
        if text:
            self._on_lines(text)

    def _close_reader(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        if self._loop:
            self._loop.remove_reader(self._reader)
        os.close(self._reader)
