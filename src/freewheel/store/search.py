"""Finds episodes among millions. Reads are short, since a long one makes a run's WAL file grow."""

import json
import re
import sqlite3
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

from freewheel.store.episodes import DROPPED, plain_row, tool_entry

Order = Literal["newest", "oldest", "highest", "lowest", "overpaid"]
Cursor = tuple[float, int]
"""The sort key and the id of the last episode that a search looked at."""

STEP = f"coalesce(trained_step, step + (state IN {DROPPED}))"
CANDIDATES = 20_000
LARGEST_BATCH = 2000
SEARCH_SECONDS = 0.25
_INDEXED = "episodes INDEXED BY episodes_in_brief"
_CONDITIONS = {
    "evaluation": "evaluation = :evaluation",
    "first": f"{STEP} >= :first",
    "last": f"{STEP} <= :last",
    "source": "source = :source",
    "task": "task_id = :task",
    "state": "state = :state",
    "ending": "ending = :ending",
    "least": "reward >= :least",
    "most": "reward <= :most",
    "tool": "instr(tools, :tool)",
    "complete": "reward NOT NULL AND ending NOT IN ('max_tokens', 'timeout')",
}
_KEYS: dict[Order, str] = {
    "newest": "id",
    "oldest": "id",
    "highest": "-reward",
    "lowest": "reward",
    "overpaid": "audit - reward",
}


def step_of(episode: dict[str, Any]) -> int:
    """The step that trained on an episode, that it evaluated, or during which it was dropped.

    This must agree with the SQL in `STEP`.
    """
    return int(episode["trained_step"] or episode["step"] + (episode["state"] in DROPPED))


@dataclass(frozen=True)
class Filter:
    """Which episodes to look at. `first` and `last` bound the step, and `least` and `most` the reward."""

    evaluation: str = ""
    first: int | None = None
    last: int | None = None
    source: str | None = None
    task: str | None = None
    state: str | None = None
    ending: str | None = None
    least: float | None = None
    most: float | None = None
    tool: str | None = None
    complete: bool = False
    """Only episodes that were scored, and were not cut off in the middle of a turn."""

    def as_sql(self) -> tuple[str, dict[str, Any]]:
        given = {name: value for name, value in vars(self).items() if value is not None}
        if not self.complete:
            del given["complete"]
        quoted = {} if self.tool is None else {"tool": tool_entry(self.tool)}
        return " AND ".join(_CONDITIONS[name] for name in given), given | quoted


@dataclass(frozen=True)
class Page:
    """One page of a search's results. `next` is where the following page starts, if there is one."""

    episodes: list[dict[str, Any]]
    next: Cursor | None
    searched: int
    """How many episodes were looked at."""


class Search:
    """Queries over episodes, for the dashboard and `freewheel episodes`.

    All but the search for text are answered from an index.
    """

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def page(self, filters: Filter, text: str, order: Order, after: Cursor | None, size: int) -> Page:
        """No index covers `text`, so a search for it may stop early, with a short page and a cursor."""
        limit = CANDIDATES if text else size + 1
        candidates = self._candidates(filters, order, after, limit)
        phrase = Phrase(text)
        deadline = time.monotonic() + SEARCH_SECONDS
        searched = 0
        found: list[dict[str, Any]] = []
        while (
            searched < len(candidates) and len(found) < size and (not searched or time.monotonic() < deadline)
        ):
            # Small batches first, for a phrase that is common. A large one reads the disk in order.
            batch_size = min(LARGEST_BATCH, size + searched)
            batch = [rowid for rowid, _, _ in candidates[searched : searched + batch_size]]
            likely = self._prefilter(batch, phrase)
            for rowid in batch:
                searched += 1
                row = self._load(rowid) if rowid in likely else None
                if row and (not text or phrase.excerpt(row)):
                    found.append(row)
                    if len(found) == size:
                        break
        is_done = searched == len(candidates) < limit
        return Page(found, None if is_done else tuple(candidates[searched - 1][1:]), searched)

    def count_and_mean(self, filters: Filter) -> tuple[int, float | None]:
        """How many there are, and their mean reward."""
        where, values = filters.as_sql()
        count, mean = self._db.execute(
            f"SELECT count(*), avg(reward) FROM {_INDEXED} WHERE {where}", values
        ).fetchone()
        return count, mean

    def ids(self, filters: Filter) -> list[int]:
        where, values = filters.as_sql()
        return [number for (number,) in self._db.execute(f"SELECT id FROM {_INDEXED} WHERE {where}", values)]

    def best_of_groups(self, filters: Filter) -> list[int]:
        """The id of each group's match with the highest reward. Of equals, the first."""
        where, values = filters.as_sql()
        group = 'step, "group"' if filters.evaluation else '"group"'
        rank = f"row_number() OVER (PARTITION BY {group} ORDER BY reward DESC, id)"
        ranked = f"SELECT id, {rank} AS rank FROM {_INDEXED} WHERE {where} AND reward NOT NULL"
        return [number for (number,) in self._db.execute(f"SELECT id FROM ({ranked}) WHERE rank = 1", values)]

    def called_tools(self) -> list[str]:
        lists = self._db.execute(f"SELECT DISTINCT tools FROM {_INDEXED} WHERE tools > ''")
        entries = {entry for (tools,) in lists for entry in tools.split("\n") if entry}
        return sorted(map(json.loads, entries))

    def find(self, number: int, *, evaluated: bool) -> sqlite3.Row | None:
        """Training episodes have one series of ids, and all the evaluations share another."""
        query = f"SELECT * FROM episodes WHERE evaluation {'>' if evaluated else '='} '' AND id = ?"
        row: sqlite3.Row | None = self._db.execute(query, (number,)).fetchone()
        return row

    def siblings(self, episode: sqlite3.Row, most: int) -> list[dict[str, Any]]:
        """The episode's group, itself included. An evaluation numbers its groups afresh at each step."""
        rows = self._db.execute(
            'SELECT * FROM episodes INDEXED BY episodes_by_group WHERE "group" = :group'
            " AND evaluation = :evaluation AND (evaluation = '' OR step = :step)"
            " ORDER BY id != :id, id LIMIT :most",
            dict(episode) | {"most": most},
        )
        return sorted(map(plain_row, rows), key=lambda row: row["id"])

    def summaries(self, filters: Filter) -> list[sqlite3.Row]:
        """The matching episodes without their content, oldest first."""
        where, values = filters.as_sql()
        query = f'SELECT id, "group", state, reward, {STEP} AS step FROM {_INDEXED} WHERE {where} ORDER BY id'
        return self._db.execute(query, values).fetchall()

    def had_gradient(self, episode: sqlite3.Row) -> bool | None:
        """Whether a trained episode got a backward pass. None if no record says."""
        row = self._db.execute(
            "SELECT record FROM steps WHERE step = ?", (episode["trained_step"],)
        ).fetchone()
        if row is None:
            return None
        record = json.loads(row[0])
        if episode["id"] not in record["episodes"]:
            return None
        position = record["episodes"].index(episode["id"])
        micro_batches = chain.from_iterable(record["updates"])
        return any(index == position for index, _ in chain.from_iterable(micro_batches))

    def audits(self, filters: Filter, most: int) -> list[sqlite3.Row]:
        """The reward and the audit of the newest episodes that have both."""
        where, values = filters.as_sql()
        query = f"SELECT reward, audit FROM {_INDEXED} WHERE {where} AND reward - audit NOT NULL"
        return self._db.execute(f"{query} ORDER BY id DESC LIMIT {most:d}", values).fetchall()

    def _candidates(self, filters: Filter, order: Order, after: Cursor | None, limit: int) -> list[Any]:
        """Each is a rowid, then a cursor."""
        key = _KEYS[order]
        where, values = filters.as_sql()
        where += f" AND {key} NOT NULL"
        if after:
            values |= {"key": after[0], "id": after[1]}
            by_id = {"newest": "id < :id", "oldest": "id > :id"}
            where += f" AND {by_id.get(order, f'({key}, -id) > (:key, -:id)')}"
        query = f"SELECT rowid, {key} AS key, id FROM {_INDEXED} WHERE {where}"
        query += " ORDER BY id" if order == "oldest" else " ORDER BY id DESC"
        if key != "id":  # fed with the newest first, the sorter rejects most ties with one comparison
            query = f"SELECT * FROM ({query} LIMIT -1) ORDER BY key, id DESC"
        return self._db.execute(f"{query} LIMIT {limit:d}", values).fetchall()

    def _prefilter(self, rowids: list[int], phrase: "Phrase") -> set[int]:
        query = (
            "SELECT rowid FROM episodes WHERE rowid IN (SELECT value FROM json_each(?)) AND details LIKE ?"
        )
        return {rowid for (rowid,) in self._db.execute(query, (json.dumps(rowids), phrase.like))}

    def _load(self, rowid: int) -> dict[str, Any] | None:
        """None if retention has just deleted it."""
        row = self._db.execute("SELECT * FROM episodes WHERE rowid = ?", (rowid,)).fetchone()
        return plain_row(row) if row else None


class Phrase:
    """Text to look for, in any case, in an episode's messages, tool calls, task, info and errors."""

    CONTEXT = 40

    def __init__(self, text: str) -> None:
        self._pattern = re.compile(re.escape(text), re.IGNORECASE)
        # JSON escapes the other characters, and not alike in both cases.
        self.like = f"%{max(re.findall(r'[ !#$&-[^-~]*', text), key=len)}%"
        """A pattern that the stored JSON of every match fits. It is far quicker to try than `excerpt`."""

    def excerpt(self, episode: dict[str, Any]) -> str | None:
        contents = [
            (message.get("reasoning_content"), message.get("content")) for message in episode["messages"]
        ]
        calls = [
            call["function"] for message in episode["messages"] for call in message.get("tool_calls", ())
        ]
        others = [episode[name] for name in ("task", "info", "error", "audit_error", "touched")]
        arguments = [call["arguments"] for call in episode["tool_calls"]]
        for text in _texts([contents, calls, arguments, others]):
            match = self._pattern.search(text)
            if match:
                start = max(0, match.start() - self.CONTEXT)
                return ("…" if start else "") + text[start : match.end() + 4 * self.CONTEXT]
        return None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _texts(child)
    elif value is not None:
        yield str(value)
