"""A run folder's layout."""

import os
import shlex
from contextlib import suppress
from pathlib import Path

from freewheel.errors import InputError
from freewheel.store.checkpoints import Checkpoints
from freewheel.store.files import LOCK_FILE

RESERVE_BYTES = 2**22
WARM_START_LOG = "warm_start.jsonl"
"""In a cached warm start, and in each run that starts from it."""


class RunFolder:
    """The paths of a run's files, so that no other module spells their names."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.toml"
        self.resolved = path / "resolved.json"
        self.fork = path / "fork.json"
        self.evaluation = path / "evaluation.json"
        self.tokenizer = path / "tokenizer.json"
        """Only a folder of `freewheel eval` has these two."""
        self.metrics = path / "metrics.jsonl"
        self.events = path / "events.jsonl"
        self.warm_start = path / WARM_START_LOG
        self.spans = path / "spans.jsonl"
        self.summary = path / "summary.json"
        self.usage = path / "usage.json"
        self.episodes = path / "episodes.db"
        self.turns = path / "turns.db"
        self.worker_turns = path / "turns"
        self.branches = path / "branches"
        self.logs = path / "logs"
        self.stalls = path / "stalls"
        self.trackers = path / "trackers"
        self.checkpoints = Checkpoints(path)
        self._lock = path / LOCK_FILE
        self._reserve = path / ".reserve"

    @classmethod
    def existing(cls, path: Path, *, or_evaluation: bool = False) -> "RunFolder":
        folder = cls(path)
        if folder.is_evaluation and not or_evaluation:
            raise InputError(
                f"{path} holds an evaluation, and not a run. `episodes`, `compare` and `dashboard` open it, "
                "and the command that began it resumes it."
            )
        if not folder.is_run:
            problem = "is not a run folder: it has no episodes.db" if path.exists() else "does not exist"
            raise InputError(f"{path} {problem}. Name the folder that `freewheel train` printed.")
        return folder

    @property
    def is_run(self) -> bool:
        return self.episodes.is_file()

    @property
    def is_evaluation(self) -> bool:
        return self.evaluation.is_file()

    def turns_of(self, writer: int) -> Path:
        """The turn logs of one rollout worker."""
        return self.worker_turns / f"{writer:016x}.db"

    def find_tokenizer(self) -> Path | None:
        """Its own, or that of its newest checkpoint."""
        checkpoints = map(self.checkpoints.path, reversed(self.checkpoints.steps()))
        files = [folder / self.tokenizer.name for folder in (self.path, *checkpoints)]
        return next(filter(Path.is_file, files), None)

    def check_unused(self, key: str = "run.dir") -> None:
        """Errors name the folder as `key`."""
        if self.is_run and not self.is_evaluation:
            raise InputError(
                f"{key}: {self.path} is already in use and won't be overwritten. "
                f"Choose another, or go on with `freewheel resume {shlex.quote(str(self.path))}`."
            )
        if self.path.exists() and (not self.path.is_dir() or self._has_foreign_files()):
            raise InputError(
                f"{key}: {self.path} is already in use and won't be overwritten. Choose another."
            )
        nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"{key}: {self.path} can't be made inside {nearest}. Choose another.")

    def reserve_disk_space(self) -> None:
        """Reserve some disk space, so that a run which fills the disk can still store its last episodes."""
        self._reserve.write_bytes(os.urandom(RESERVE_BYTES))  # zeros may take no room

    def release_disk_space(self) -> None:
        with suppress(OSError):
            self._reserve.unlink()

    def _has_foreign_files(self) -> bool:
        # A run that was killed while it made the folder leaves only these, and nothing to resume.
        own = {self._lock, self.recipe, self.recipe.with_suffix(".partial")} if self._lock.exists() else set()
        return any(path not in own for path in self.path.iterdir())
