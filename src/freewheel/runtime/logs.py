"""What workers print: shown on the terminal a line at a time, and kept in a run's `logs` folder."""

import re
import sys
import time
from collections import deque
from pathlib import Path

from freewheel.terminal import printable

MAX_FILE_BYTES = 5 * 2**20
"""A log that would grow past this is renamed to NAME.log.1, in place of the one before."""
EARLY_BATCHES = 256
"""Workers start before a run has its folder. So many of their latest writes wait for it."""
SHOWN_LINES = 100
SHOWN_SECONDS = 10.0
"""Of output that is kept in a folder, the terminal gets at most `SHOWN_LINES` in this time."""
SHOWN_CHARACTERS = 2000
TRACEBACKS = "tracebacks"


class WorkerLogs:
    """Only the controller writes to the terminal, so that no worker's text lands inside its progress bar."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._early: deque[tuple[str, bytes]] = deque(maxlen=EARLY_BATCHES)
        self._period_start = time.monotonic()
        self._lines_in_period = 0
        self._has_failed = False

    def keep_in(self, folder: Path) -> None:
        """Write all output to this folder, beginning with what has been printed so far."""
        self._folder = folder
        while self._early:
            self._append(*self._early.popleft())

    def on_output(self, name: str, process: str, text: str) -> None:
        """Take whole lines from one process. Workers with the same `name` share a file."""
        lines = _split_lines(text)
        label = f"{name}, {process}"
        self._keep(name, label, lines)
        self._show(label, lines)

    def keep_traceback(self, label: str, traceback: str) -> None:
        """It is not shown, since the failure is reported in a line of its own."""
        self._keep(TRACEBACKS, label, _split_lines(traceback))

    def _keep(self, name: str, label: str, lines: list[str]) -> None:
        prefix = f"{time.strftime('%Y-%m-%d %H:%M:%S')} [{_one_line(label)}] "
        text = "".join(f"{prefix}{line}\n" for line in lines)
        self._append(name, text.encode())

    def _append(self, name: str, data: bytes) -> None:
        if self._folder is None:
            self._early.append((name, data))
            return
        stem = re.sub(r"[^\w-]+", "-", name)
        file = self._folder / f"{stem}.log"
        data = data[-MAX_FILE_BYTES:]
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)  # a print may hold a secret that we don't know
            if file.exists() and file.stat().st_size + len(data) > MAX_FILE_BYTES:
                file.replace(f"{file}.1")
            with file.open("ab") as log:
                log.write(data)
        except OSError as error:  # a run is worth more than its log
            if not self._has_failed:
                print(
                    printable(f"{file} can't be written, so it has gaps: {error.strerror}."), file=sys.stderr
                )
            self._has_failed = True

    def _show(self, label: str, lines: list[str]) -> None:
        prefix = f"[{_one_line(label)}] "
        if self._folder is None:
            shown = [prefix + line for line in lines]
        else:
            shown = self._within_limit(prefix, lines)
        if shown:
            print("\n".join(shown), file=sys.stderr)

    def _within_limit(self, prefix: str, lines: list[str]) -> list[str]:
        """Drawing every line of a worker that prints at each call would slow the controller down."""
        now = time.monotonic()
        if now - self._period_start >= SHOWN_SECONDS:
            self._period_start = now
            self._lines_in_period = 0
        room = SHOWN_LINES - self._lines_in_period
        self._lines_in_period += len(lines)
        if room < 0:
            return []
        shown = [prefix + _shortened(line) for line in lines[:room]]
        if len(lines) > room:
            shown.append(printable(f"The workers print too much to show. It is all in {self._folder}"))
        return shown


def _split_lines(text: str) -> list[str]:
    """A carriage return ends a line too, or a worker's own progress bar would be one endless line."""
    return printable(re.sub(r"\r\n?", "\n", text)).removesuffix("\n").split("\n")


def _one_line(label: str) -> str:
    return " ".join(printable(label).split())


def _shortened(line: str) -> str:
    return line if len(line) <= SHOWN_CHARACTERS else f"{line[:SHOWN_CHARACTERS]}..."
