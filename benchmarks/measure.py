"""Runs `freewheel train` in a fresh process, and reads what it did."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil


@dataclass
class Measured:
    folder: Path
    wall_seconds: float
    peak_gb: float
    """The most that all its processes held at once, with shared pages counted once (PSS)."""

    @property
    def summary(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / "summary.json").read_text()))

    def rows(self, key: str = "time/step") -> list[dict[str, Any]]:
        rows = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [row for row in rows if key in row]

    def total(self, key: str, skip: int = 0) -> float:
        return float(sum(row[key] for row in self.rows()[skip:]))


@contextmanager
def train(recipe: str, overrides: Sequence[str]) -> Iterator[Measured]:
    """The run's folder is deleted when the block ends."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "freewheel", "train", recipe, *overrides, f"run.dir={scratch}"]
        started = time.monotonic()
        peak_gb = run_watching_memory(command)
        yield Measured(Path(scratch), time.monotonic() - started, peak_gb)


def run_watching_memory(command: Sequence[str]) -> float:
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_full_info().pss for member in family))
            time.sleep(1)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed")
    return peak / 1e9


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))
