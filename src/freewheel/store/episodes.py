"""episodes.db: every episode of a run, and the redo log of its steps."""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from freewheel.errors import InputError
from freewheel.jsonable import as_json
from freewheel.records import Episode, FinalState, StepRecord, Task, ToolCall, Trace
from freewheel.store.blobs import pack_traces, unpack_traces
from freewheel.store.folder import FORMAT, check_format

WAITING = "waiting"
"""The state of a finished episode in the buffer. No episode is left in it when a run ends."""
EVALUATED = "evaluated"

_SCHEMA = f"""
PRAGMA user_version = {FORMAT};
CREATE TABLE episodes (
    evaluation TEXT NOT NULL,  -- the evaluation's name, or '' for a training episode
    id INTEGER NOT NULL,
    source TEXT NOT NULL,
    task_id TEXT NOT NULL,
    "group" INTEGER NOT NULL,
    state TEXT NOT NULL,
    ending TEXT,
    step INTEGER NOT NULL,     -- the steps done when it ended, or the step that was evaluated
    trained_step INTEGER,
    reward REAL,
    details TEXT NOT NULL,     -- JSON
    traces BLOB NOT NULL,
    UNIQUE (evaluation, id)
);
CREATE INDEX episodes_by_step ON episodes (step);
CREATE TABLE steps (step INTEGER PRIMARY KEY, record TEXT NOT NULL);
"""
_DETAILS = (
    *("reward_parts", "turn_rewards", "credits", "reward_version"),
    *("messages", "final_text", "info", "touched", "restarts", "error", "seconds"),
)


class EpisodeWriter:
    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path)
        # NORMAL survives any crash of the process; only a power cut can lose the last commits.
        self._db.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {_SCHEMA}")
        self._pruned: Counter[str] = Counter()

    def add(self, episodes: Iterable[tuple[Episode, str]], step: int, evaluation: str = "") -> None:
        """Write episodes, each with its state, in one transaction."""
        rows = [
            (
                evaluation,
                episode.id,
                episode.source,
                episode.task.id,
                episode.group,
                state,
                episode.ending,
                step,
                episode.reward,
                _details(episode),
                pack_traces(episode.traces),
            )
            for episode, state in episodes
        ]
        with self._db:
            self._db.executemany("INSERT INTO episodes VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL, ?, ?, ?)", rows)

    def settle(self, ids: Iterable[int], state: FinalState, trained_step: int | None = None) -> None:
        with self._db:
            self._db.executemany(
                "UPDATE episodes SET state = ?, trained_step = ? WHERE evaluation = '' AND id = ?",
                [(state, trained_step, episode) for episode in ids],
            )

    def record_step(self, record: StepRecord) -> None:
        with self._db:
            self._db.execute("INSERT INTO steps VALUES (?, ?)", (record.step, json.dumps(vars(record))))

    def prune(self, through_step: int) -> None:
        """Delete what was over and done with by a step. The counts still include it."""
        with self._db:
            deleted = self._db.execute(
                "DELETE FROM episodes WHERE step < ?1 AND state != ?2 AND coalesce(trained_step, 0) <= ?1"
                " RETURNING state",
                (through_step, WAITING),
            )
            self._pruned.update(state for (state,) in deleted)

    def close(self) -> dict[str, int]:
        """Mark what is still waiting as unused, and count the episodes in each final state."""
        with self._db:
            self._db.execute("UPDATE episodes SET state = 'unused' WHERE state = ?", (WAITING,))
        counts = self._pruned + Counter(
            dict(self._db.execute("SELECT state, count(*) FROM episodes GROUP BY 1"))
        )
        self._db.close()
        return {state: counts[state] for state in get_args(FinalState)}


class EpisodeReader:
    """Reads a run, finished or not, without changing it."""

    def __init__(self, path: Path) -> None:
        try:
            self._db = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)
            check_format(self._db.execute("PRAGMA user_version").fetchone()[0], path)
            self._db.execute("SELECT 1 FROM episodes LIMIT 1")
        except sqlite3.DatabaseError as error:
            raise InputError(f"{path} can't be read: {error}.") from None
        self._db.row_factory = sqlite3.Row

    def close(self) -> None:
        self._db.close()

    def rows(
        self,
        *,
        evaluation: str = "",
        step: int | None = None,
        source: str | None = None,
        state: str | None = None,
        last: int | None = None,
    ) -> Iterator[dict[str, Any]]:
        """Episodes as plain JSON, in order. `step` is the step that trained on them or was evaluated."""
        filters = {"evaluation": evaluation, "step" if evaluation else "trained_step": step}
        filters |= {"source": source, "state": state}
        given = {column: value for column, value in filters.items() if value is not None}
        where = " AND ".join(f"{column} = ?" for column in given)
        if last is not None:
            where = f"rowid IN (SELECT rowid FROM episodes WHERE {where} ORDER BY id DESC LIMIT {int(last)})"
        for found in self._db.execute(f"SELECT * FROM episodes WHERE {where} ORDER BY id", [*given.values()]):
            row = dict(found)
            traces = [
                {name: list(column) for name, column in vars(trace).items() if name != "turn_ends"}
                for trace in unpack_traces(row.pop("traces"))
            ]
            details = json.loads(row.pop("details"))
            yield row | details | {"traces": traces}

    def scored(self) -> Iterator[Episode]:
        """The training episodes that have a reward, with each group's together."""
        query = """SELECT * FROM episodes WHERE evaluation = '' AND reward NOT NULL ORDER BY "group", id"""
        for row in self._db.execute(query):
            details = json.loads(row["details"])
            details["task"] = Task(details["task"])
            details["tool_calls"] = [ToolCall(**call) for call in details["tool_calls"]]
            columns = {name: row[name] for name in ("id", "source", "group", "ending", "reward")}
            yield Episode(**details, **columns, traces=unpack_traces(row["traces"]))

    def names(self, column: Literal["evaluation", "source"]) -> list[str]:
        return [name for (name,) in self._db.execute(f"SELECT DISTINCT {column} FROM episodes") if name]

    def steps(self, after: int) -> Iterator[StepRecord]:
        for (text,) in self._db.execute("SELECT record FROM steps WHERE step > ? ORDER BY step", (after,)):
            record = StepRecord(**json.loads(text))
            record.updates = [[[(e, t) for e, t in names] for names in update] for update in record.updates]
            record.probe = (record.probe[0], record.probe[1]) if record.probe else None
            yield record

    def traces(self, episodes: Sequence[int]) -> list[list[Trace]]:
        query = "SELECT traces FROM episodes WHERE evaluation = '' AND id = ?"
        return [unpack_traces(self._db.execute(query, (episode,)).fetchone()[0]) for episode in episodes]


def _details(episode: Episode) -> str:
    details = {"task": dict(episode.task), "tool_calls": [vars(call) for call in episode.tool_calls]}
    details |= {name: getattr(episode, name) for name in _DETAILS}
    try:
        return json.dumps(details, allow_nan=False)
    except (TypeError, ValueError, RuntimeError):
        return json.dumps({name: as_json(value) for name, value in details.items()})
