"""A run's checkpoints: written atomically, verified before use, and never removed while in use."""

import fcntl
import json
import os
import shutil
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from freewheel.errors import InputError
from freewheel.store.files import fsync, write_json
from freewheel.store.format import FORMAT, check_format

STATE_FILE = "state.json"


class Checkpoints:
    """A run's `checkpoints/` folder. Each checkpoint lists its files' checksums, so damage is noticed."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._root = run / "checkpoints"
        self.best_file = self._root / "best.json"
        self.bytes_read = 0
        """Shows that a long verification or commit is making progress."""

    def steps(self) -> list[int]:
        numbers = (path.name.removeprefix("step_") for path in self._root.glob("step_*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def path(self, step: int) -> Path:
        return self._root / f"step_{step}"

    def find(self, step: int | None = None) -> Path:
        """The checkpoint of `step`, or the newest."""
        steps = self.steps()
        if not steps:
            raise InputError(f"{self._run} has no checkpoint yet.")
        if step is not None and step not in steps:
            raise InputError(
                f"{self._run} has no checkpoint of step {step}. It has: {', '.join(map(str, steps))}."
            )
        step = steps[-1] if step is None else step
        damage = self.find_damage(step)
        if damage:
            raise InputError(f"{self.path(step)} is damaged: {damage}. Use another step.")
        return self.path(step)

    def find_damage(self, step: int) -> str | None:
        """What is wrong with a checkpoint, if anything. This reads every byte of it."""
        path = self.path(step)
        try:
            state = json.loads((path / STATE_FILE).read_bytes())
            check_format(state["format"], path)
            expected = dict(state["files"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return f"its {STATE_FILE} can't be read"
        for name, checksum in expected.items():
            if not (path / name).is_file():
                return f"{name} is missing"
            if self._checksum(path / name) != checksum:
                return f"{name} is not as it was written"
        return None

    def mark_damaged(self, step: int) -> Path:
        """Rename a damaged checkpoint, so that nothing mistakes it for an intact one."""
        renamed = self._root / f"damaged_step_{step}"
        shutil.rmtree(renamed, ignore_errors=True)
        return self.path(step).rename(renamed)

    def begin(self, step: int) -> Path:
        """An empty folder to fill, and then to `commit`."""
        partial = self._root / f".partial_{step}_{os.urandom(4).hex()}"
        partial.mkdir(parents=True)
        return partial

    def commit(self, step: int, partial: Path) -> None:
        """Give a checkpoint its real name, once all of it is on the disk."""
        written = sorted(path for path in partial.rglob("*") if path.is_file())
        files = {str(file.relative_to(partial)): self._checksum(file) for file in written}
        write_json(partial / STATE_FILE, {"format": FORMAT, "step": step, "files": files})
        for path in (*partial.rglob("*"), partial):
            fsync(path)
        partial.rename(self.path(step))
        fsync(self._root)

    def remove_leftovers(self) -> None:
        """Delete what a crash left half written or half removed."""
        for leftover in self._root.glob(".*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def keep_only(self, wanted: Collection[int], among: Collection[int]) -> None:
        """Delete the checkpoints of `among` that are not `wanted`, except those that are in use."""
        for step in set(among) - set(wanted):
            trash = self._root / f".removing_{step}"
            with (
                suppress(BlockingIOError, FileNotFoundError),
                (self.path(step) / STATE_FILE).open("r+") as file,
            ):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Renamed first, so that a crash can't leave half a checkpoint under its real name.
                self.path(step).rename(trash)
            shutil.rmtree(trash, ignore_errors=True)

    def best(self) -> dict[str, Any] | None:
        """The best checkpoint's `step`, and the `metric` and `value` that it was chosen by."""
        with suppress(FileNotFoundError, ValueError):
            return dict(json.loads(self.best_file.read_bytes())) or None
        return None

    def set_best(self, best: dict[str, Any] | None) -> None:
        if best != self.best():
            write_json(self.best_file, best or {})

    def _checksum(self, path: Path) -> dict[str, int]:
        size = 0
        crc = 0
        with path.open("rb") as file:
            while block := file.read(2**16):
                size += len(block)
                crc = zlib.crc32(block, crc)
                self.bytes_read += len(block)
        return {"bytes": size, "crc32": crc}


@contextmanager
def keep_checkpoint(checkpoint: Path) -> Iterator[Path]:
    """Keep a checkpoint from being deleted during the block. A folder that is no checkpoint needs no lock."""
    if not (checkpoint / STATE_FILE).is_file():
        yield checkpoint
        return
    with (checkpoint / STATE_FILE).open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        if not checkpoint.is_dir():
            raise InputError(f"{checkpoint} has just been removed by its run. Try again.")
        yield checkpoint
