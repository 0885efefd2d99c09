"""Runs `freewheel train` in a fresh process, and reads what it did."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

import psutil


@dataclass
class Measured:
    """Reads a run's folder for a benchmark, while the run goes on or after it."""

    folder: Path
    wall_seconds: float = 0.0
    peak_gb: float = 0.0
    """The most that all its processes held at once, with shared pages counted once (PSS)."""

    @property
    def summary(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / "summary.json").read_text()))

    def rows(self, key: str = "time/step") -> list[dict[str, Any]]:
        path = self.folder / "metrics.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [row for row in map(json.loads, lines) if key in row]

    def events(self, kind: str) -> list[dict[str, Any]]:
        rows = map(json.loads, (self.folder / "events.jsonl").read_text().splitlines())
        return [row for row in rows if row["kind"] == kind]

    def total(self, key: str) -> float:
        return float(sum(row[key] for row in self.rows()))


@contextmanager
def train(
    recipe: str,
    overrides: Sequence[str],
    until: Callable[[Measured], object] = lambda run: False,
    *,
    measure_memory: bool = False,
) -> Iterator[Measured]:
    """The run is stopped early once `until` holds. Its folder is deleted when the block ends.

    Only with `measure_memory` does it get a `peak_gb`, since that takes a tenth of a core.
    """
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "freewheel", "train", recipe, *overrides, f"run.dir={scratch}"]
        run = Measured(Path(scratch))
        started = time.monotonic()
        run.peak_gb = run_watching_memory(command, lambda: until(run), measure_memory=measure_memory)
        run.wall_seconds = time.monotonic() - started
        yield run


def vault_start(results: Path) -> Path:
    return starting_model("vault-grpo", results)


def starting_model(recipe: str, results: Path) -> Path:
    """The model that a recipe starts from. The first call copies it into the folder of results."""
    start = results / "start"
    if not start.exists():
        with train(recipe, ["run.steps=1", "eval=[]"]) as first:  # for its warm start
            partial = results / "start.partial"
            shutil.copytree(first.folder / "checkpoints" / "step_0", partial, dirs_exist_ok=True)
            partial.rename(start)
    return start


def run_watching_memory(
    command: Sequence[str], until: Callable[[], object] = lambda: False, *, measure_memory: bool = True
) -> float:
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if until():
                process.terminate()
                return peak / 1e9
            with suppress(psutil.Error):
                processes = [process, *process.children(recursive=True)] if measure_memory else []
                peak = max(peak, sum(running.memory_full_info().pss for running in processes))
                process.wait(timeout=2)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed")
    return peak / 1e9


def spread(values: Sequence[float], form: str = ".2f") -> str:
    """The mean, with the lowest and highest unless they are the same."""
    if len({format(value, form) for value in values}) == 1:
        return format(values[0], form)
    return f"{fmean(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def median_and_range(values: Sequence[float], form: str = ".2f") -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))
