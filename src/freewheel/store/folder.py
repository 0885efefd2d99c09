"""A run folder's layout, its summary and its checkpoints."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from freewheel.errors import InputError

FORMAT = 1
"""The version of everything in a run folder."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.toml"
        self.metrics = path / "metrics.jsonl"
        self.events = path / "events.jsonl"
        self.spans = path / "spans.jsonl"
        self.summary = path / "summary.json"
        self.usage = path / "usage.json"
        self.episodes = path / "episodes.db"
        self._checkpoints = path / "checkpoints"

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        folder = cls(path)
        if not folder.episodes.is_file():
            problem = "is not a run folder: it has no episodes.db" if path.exists() else "does not exist"
            raise InputError(f"{path} {problem}. Name the folder that `freewheel train` printed.")
        return folder

    def check_unused(self) -> None:
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise self._in_use()
        nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"run.dir: {self.path} can't be made inside {nearest}. Choose another.")

    def create(self, recipe: str) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            # Exclusive, so that of two runs started at once only one gets the folder.
            with self.recipe.open("x", encoding="utf-8") as file:
                file.write(recipe)
        except FileExistsError:
            raise self._in_use() from None
        except OSError as error:
            raise InputError(
                f"run.dir: {self.path} can't be made: {error.strerror}. Choose another."
            ) from None

    @staticmethod
    def write_json(path: Path, content: dict[str, Any]) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        partial.replace(path)

    def checkpoint_steps(self) -> list[int]:
        numbers = (path.name.removeprefix("step_") for path in self._checkpoints.glob("step_*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def checkpoint(self, step: int | None = None) -> Path:
        """The checkpoint of `step`, or the newest."""
        steps = self.checkpoint_steps()
        if not steps:
            raise InputError(f"{self.path} has no checkpoint yet.")
        if step is not None and step not in steps:
            raise InputError(
                f"{self.path} has no checkpoint of step {step}. It has: {', '.join(map(str, steps))}."
            )
        path = self._checkpoints / f"step_{steps[-1] if step is None else step}"
        try:
            check_format(json.loads((path / "state.json").read_bytes())["format"], path)
        except (OSError, ValueError, KeyError):
            raise InputError(f"{path} is damaged: its state.json can't be read. Use another step.") from None
        return path

    @contextmanager
    def new_checkpoint(self, step: int) -> Iterator[Path]:
        with built_aside(self._checkpoints / f"step_{step}") as partial:
            yield partial
            (partial / "state.json").write_text(json.dumps({"format": FORMAT, "step": step}) + "\n")

    def keep_newest_checkpoints(self, count: int) -> None:
        for step in self.checkpoint_steps()[:-count]:
            # Renamed first, so that a crash can't leave half a checkpoint under its real name.
            shutil.rmtree(
                (self._checkpoints / f"step_{step}").rename(self._checkpoints / f".removing_{step}")
            )

    def _in_use(self) -> InputError:
        return InputError(f"run.dir: {self.path} is already in use and won't be overwritten. Choose another.")


@contextmanager
def built_aside(destination: Path) -> Iterator[Path]:
    """A folder to fill, which takes its real name only once it is whole."""
    partial = destination.with_name(f".{destination.name}.partial-{os.getpid()}")
    partial.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        # If another process has just built the same thing, theirs stands.
        if not (destination.is_dir() and any(destination.iterdir())):
            partial.rename(destination)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def check_format(found: int, path: Path) -> None:
    if found > FORMAT:
        raise InputError(f"{path} has format {found}, and this Freewheel reads up to {FORMAT}. Upgrade it.")
