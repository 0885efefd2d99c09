"""An evaluation's folder. It has a run's layout, so whatever reads a run's episodes reads it too."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from freewheel.commands.evaluate.players import ScoredModel, Turns
from freewheel.config.recipe import Recipe
from freewheel.config.sharing import has_private_settings
from freewheel.config.stored import dump_recipe, written_table
from freewheel.errors import InputError
from freewheel.model.folder import copy_files, read_json
from freewheel.records import Episode
from freewheel.redaction import KNOWN
from freewheel.store.database import Database
from freewheel.store.episodes import EVALUATED, read_episode
from freewheel.store.files import LOCK_FILE, is_locked, locked, write_json, write_lines, write_text
from freewheel.store.folder import RunFolder
from freewheel.store.format import FORMAT, check_format
from freewheel.store.ledger import Ledger

DEFAULT_PARENT = Path("evals")
FAILED = "failed"


@dataclass(frozen=True)
class Header:
    """What is being scored. An evaluation resumes only under the same conditions."""

    model: str
    step: int
    url: str | None
    evaluations: list[str]
    conditions: dict[str, Any]
    """By what a message calls each of them."""
    reward_aliases: dict[str, str]
    """Each reward's version, by the one that a run of the first release has for the same reward."""


def check_usable(path: Path) -> None:
    """Before any model is loaded."""
    folder = RunFolder(path)
    if folder.is_evaluation or not path.exists():
        return
    leftovers = {LOCK_FILE, folder.evaluation.with_suffix(".partial").name}
    if not path.is_dir() or any(child.name not in leftovers for child in path.iterdir()):
        raise InputError(f"--out: {path} holds no evaluation, and won't be overwritten. Choose another.")


def digest_of(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def default_path(header: Header) -> Path:
    """The same command finds its unfinished folder again, and after a finished one it gets a new folder."""
    stem = re.sub(r"[^\w.]+", "-", f"{header.model:.80}-{digest_of(header.conditions):.6}").lstrip("-.")
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    paths = (DEFAULT_PARENT / name for name in names)
    return next(path for path in paths if not path.exists() or _is_resumable(RunFolder(path)))


def _is_resumable(folder: RunFolder) -> bool:
    return folder.is_evaluation and _status(folder) in (None, "stopped") and not is_locked(folder.path)


def _status(folder: RunFolder) -> str | None:
    return read_json(folder.summary).get("status") if folder.summary.is_file() else None


class EvaluationFolder:
    """Each episode is committed as it ends, so a crash loses only those that were running."""

    def __init__(self, path: Path, header: Header, until_exit: ExitStack, cleanup: AsyncExitStack) -> None:
        """`cleanup` closes the database, which only the event loop's thread may do. `end` comes after it."""
        self.path = path
        self._step = header.step
        self._folder = RunFolder(path)
        until_exit.enter_context(locked(path))
        check_usable(path)
        if not self._folder.is_evaluation:
            self._write_header(header)
        step, conditions = self._read_header()  # first, since another program's file may have that name
        self._database = cleanup.enter_context(closing(Database(self._folder.episodes)))
        if self._database.execute("SELECT 1 FROM episodes LIMIT 1").fetchone():
            self._check_same(conditions, header)
            self._step = step
        else:  # as after a server refused a setting, which the user has now corrected
            self._write_header(header)
            self._folder.tokenizer.unlink(missing_ok=True)
        self._ledger = Ledger(self._database)

    def begin(self, recipe: Recipe, model: ScoredModel) -> None:
        folder = self._folder
        if model.folder is None and _status(folder) == "finished":
            raise InputError(
                f"--out: {self.path} holds a finished evaluation, and the server may have other weights by "
                "now. Choose another folder."
            )
        run = recipe.run.model_copy(update={"dir": str(self.path.absolute())})
        revision = recipe.model.revision if model.folder and recipe.model.is_on_hub else ""
        scored = recipe.model.model_copy(update={"name": model.name, "revision": revision})
        stored = recipe.model_copy(update={"run": run, "model": scored})
        is_private = has_private_settings(written_table(stored))
        if is_private:
            self._database.make_private()
        write_text(folder.recipe, dump_recipe(stored), private=is_private)
        if model.folder:
            copy_files((folder.tokenizer.name,), model.folder, self.path)
        folder.summary.unlink(missing_ok=True)
        model.logs.keep_in(folder.logs)
        for player in model.players:
            player.task_source.host.logs = model.logs

    def add(self, evaluation: str, episode: Episode, turns: Turns) -> None:
        """It replaces any episode with the same id."""
        with self._database.transaction():
            state = FAILED if episode.has_failed else EVALUATED
            self._ledger.put_evaluated(episode, state, self._step, evaluation)
            if episode.has_failed and turns:
                self._database.set_note(f"turns/{episode.id}", turns)

    def has(self, evaluation: str, id: int) -> bool:
        query = "SELECT 1 FROM episodes WHERE evaluation = ? AND id = ?"
        return self._database.execute(query, (evaluation, id)).fetchone() is not None

    def count(self, evaluation: str, state: str | None = None) -> int:
        query = "SELECT count(*) FROM episodes WHERE evaluation = ? AND state = coalesce(?, state)"
        return int(self._database.execute(query, (evaluation, state)).fetchone()[0])

    def failed(self, evaluation: str) -> Iterator[tuple[Episode, Turns]]:
        """One query for each, so that episodes may be replaced meanwhile."""
        query = "SELECT * FROM episodes WHERE evaluation = ? AND id > ? AND state = ? ORDER BY id LIMIT 1"
        last = -1
        while True:
            row = self._database.execute(query, (evaluation, last, FAILED)).fetchone()
            if row is None:
                return
            last = row["id"]
            yield read_episode(row, self._database.execute), self._database.note(f"turns/{last}", {})

    def episodes(self, evaluation: str) -> "_StoredEpisodes":
        return _StoredEpisodes(self._database, evaluation)

    def write_scores(self, scores: dict[str, dict[str, float]], seconds: float) -> None:
        row: dict[str, float] = {"step": self._step, "time": round(seconds, 3)}
        for name, metrics in scores.items():
            row |= {f"eval/{name}/{key}": value for key, value in metrics.items()}
        write_lines(self._folder.metrics, [row])

    def end(self, status: str, error: str | None = None) -> None:
        summary = {"format": FORMAT, "status": status}
        write_json(self._folder.summary, summary | ({"error": KNOWN.hide(error)} if error else {}))

    def _write_header(self, header: Header) -> None:
        write_json(self._folder.evaluation, {"format": FORMAT} | vars(header))

    def _read_header(self) -> tuple[int, dict[str, Any]]:
        """Its step and its conditions."""
        path = self._folder.evaluation
        stored = read_json(path)
        try:
            check_format(stored["format"], path)
            return int(stored["step"]), dict(stored["conditions"])
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{path} is damaged. Choose another folder.") from None

    def _check_same(self, conditions: dict[str, Any], header: Header) -> None:
        for name, value in header.conditions.items():
            if conditions.get(name) != value:
                raise InputError(
                    f"--out: {self.path} holds an evaluation that differs in {name}. Choose another folder."
                )


@dataclass(frozen=True)
class _StoredEpisodes:
    """Each pass reads them afresh, one at a time."""

    database: Database
    evaluation: str

    def __iter__(self) -> Iterator[Episode]:
        query = "SELECT * FROM episodes WHERE evaluation = ? ORDER BY id"
        for row in self.database.execute(query, (self.evaluation,)):
            episode = read_episode(row, self.database.execute)
            if episode.error and row["state"] != FAILED:
                # An agent raised at a limit. Which limit is not stored, and makes no difference to a score.
                episode = replace(episode, exceeded="max_turns")
            yield episode
