"""Finds episodes among millions. Reads are short, since a long one makes a run's WAL file grow."""

import json
import re
import sqlite3
import time
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

from freewheel.store.episode_files.rows import IS_IN_FILE
from freewheel.store.episodes import DROPPED, WAITING, plain_row, tool_entry
from freewheel.store.text_index import (
    CallProblem,
    all_calls,
    problem_line,
    problems_of,
    ranges_without,
    searched_texts,
)

Order = Literal["newest", "oldest", "highest", "lowest", "overpaid"]
Cursor = tuple[float, int]
"""The sort key and the id of the last episode that a search looked at."""

STEP = f"coalesce(trained_step, step + (evaluation = '' AND state IN {DROPPED}))"
UNCOUNTED = ("stale", "unused", WAITING)
"""The states of episodes that may have a reward, but that no step's mean reward or task map includes."""
COUNTED = f"reward NOT NULL AND state NOT IN {UNCOUNTED}"
FIRST_CANDIDATES = 1000
CANDIDATES = 20_000
LARGEST_BATCH = 2000
SEARCH_SECONDS = 0.25
_INDEXED = "episodes INDEXED BY episodes_in_brief"
_SAME_GROUP = """evaluation = :evaluation AND "group" = :group AND (evaluation = '' OR step = :step)"""
_TOTALS = f"count(*), count(*) FILTER (WHERE {COUNTED}), avg(reward) FILTER (WHERE {COUNTED})"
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
    "counted": COUNTED,
    "complete": "reward NOT NULL AND ending NOT IN ('max_tokens', 'timeout')",
}
_KEYS: dict[Order, str] = {
    "newest": "id",
    "oldest": "id",
    "highest": "-reward",
    "lowest": "reward",
    "overpaid": "audit - reward",
}

_ERROR = """details LIKE '%"error": true%'"""
_FAULT = """details LIKE '%"fault": "%'"""
_INVALID = """details LIKE '%"valid": false%'"""
_HAS_PROBLEM: dict[CallProblem | None, str] = {
    None: "1",
    "error": _ERROR,
    "fault": _FAULT,
    "invalid": _INVALID,
    "any": f"{_ERROR} OR {_FAULT} OR {_INVALID}",
}


def step_of(episode: dict[str, Any]) -> int:
    """The step that trained on an episode, that it evaluated, or whose metrics count it as dropped.

    This must agree with the SQL in `STEP`.
    """
    is_dropped = not episode["evaluation"] and episode["state"] in DROPPED
    return int(episode["trained_step"] or episode["step"] + is_dropped)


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
    counted: bool = False
    """Only episodes that count in a mean reward."""

    def as_sql(self) -> tuple[str, dict[str, Any]]:
        given = {
            name: value for name, value in vars(self).items() if value is not None and value is not False
        }
        quoted = {} if self.tool is None else {"tool": tool_entry(self.tool)}
        return " AND ".join(_CONDITIONS[name] for name in given), given | quoted


class Content:
    """What to look for inside episodes: `text` in any case, and a call of `tool` that had a `problem`."""

    CONTEXT = 40

    def __init__(self, text: str = "", problem: CallProblem | None = None, tool: str | None = None) -> None:
        self.text = text
        self.problem = problem
        self._tool = tool
        self._pattern = re.compile(re.escape(text), re.IGNORECASE)
        self.indexed_texts = [text] if text else []
        if problem:
            self.indexed_texts.append(problem_line(problem, tool or ""))
        # JSON escapes the other characters, and not alike in both cases.
        self.like = f"%{max(re.findall(r'[ !#$&-[^-~]*', text), key=len)}%"
        """A pattern that the stored JSON of every match fits. It is far quicker to try than `is_in`."""

    def is_in(self, episode: dict[str, Any]) -> bool:
        if self.problem and not self.call_with_problem(episode):
            return False
        return not self.text or self.excerpt(episode) is not None

    def call_with_problem(self, episode: dict[str, Any]) -> dict[str, Any] | None:
        calls = (call for call in all_calls(episode) if self._tool in (None, call["name"]))
        return next((call for call in calls if self.problem in problems_of(call)), None)

    def excerpt(self, episode: dict[str, Any]) -> str | None:
        for text in searched_texts(episode):
            match = self._pattern.search(text)
            if match:
                start = max(0, match.start() - self.CONTEXT)
                return ("…" if start else "") + text[start : match.end() + 4 * self.CONTEXT]
        return None


@dataclass(frozen=True)
class Page:
    """One page of a search's results. `next` is where the following page starts, if there is one."""

    episodes: list[dict[str, Any]]
    next: Cursor | None


@dataclass(frozen=True)
class Totals:
    """How many episodes there are, how many of them count in a mean reward, and that mean."""

    count: int
    counted: int
    reward: float | None


class Search:
    """Queries over episodes, for the dashboard and `freewheel episodes`.

    All but the search for `Content` are answered without reading the episodes themselves.
    """

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def page(self, filters: Filter, content: Content, order: Order, after: Cursor | None, size: int) -> Page:
        """A search for `content` may stop early, with a short page and a cursor."""
        started = time.monotonic()
        excluded = b""
        if not content.indexed_texts:
            limit = size + 1
        elif after is None:  # what is common, or is narrowed down by the filters, needs no index
            limit = FIRST_CANDIDATES
        else:
            limit = CANDIDATES
            excluded = self._excluded(content)
        candidates = self._candidates(filters, order, after, limit, excluded)
        # The next page has to find its candidates afresh, so this one gets as long again to use them.
        now = time.monotonic()
        deadline = now + max(SEARCH_SECONDS, now - started)
        searched = 0
        found: list[dict[str, Any]] = []
        while (
            searched < len(candidates) and len(found) < size and (not searched or time.monotonic() < deadline)
        ):
            # Small batches first, for a phrase that is common. A large one reads the disk in order.
            batch_size = min(LARGEST_BATCH, size + searched)
            batch = [rowid for rowid, _, _ in candidates[searched : searched + batch_size]]
            likely = self._prefilter(batch, content)
            for rowid in batch:
                searched += 1
                row = self._load(rowid) if rowid in likely else None
                if row and content.is_in(row):
                    found.append(row)
                    if len(found) == size:
                        break
        is_done = searched == len(candidates) < limit
        return Page(found, None if is_done else tuple(candidates[searched - 1][1:]))

    def totals(self, filters: Filter) -> Totals:
        where, values = filters.as_sql()
        return Totals(*self._db.execute(f"SELECT {_TOTALS} FROM {_INDEXED} WHERE {where}", values).fetchone())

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

    def evaluations_with_task(self, task: str) -> dict[str, int]:
        """How many episodes the task has in each evaluation, and under "" in training."""
        query = f"SELECT evaluation, count(*) FROM {_INDEXED} WHERE task_id = ? GROUP BY evaluation"
        return dict(map(tuple, self._db.execute(query, (task,))))

    def called_tools(self) -> list[str]:
        lists = self._db.execute(f"SELECT DISTINCT tools FROM {_INDEXED} WHERE tools > ''")
        entries = {entry for (tools,) in lists for entry in tools.split("\n") if entry}
        return sorted(filter(None, map(json.loads, entries)))  # a malformed call has an empty name

    def find(self, number: int, *, evaluated: bool) -> sqlite3.Row | None:
        """Training episodes have one series of ids, and all the evaluations share another."""
        query = f"SELECT * FROM episodes WHERE evaluation {'>' if evaluated else '='} '' AND id = ?"
        row: sqlite3.Row | None = self._db.execute(query, (number,)).fetchone()
        return row

    def siblings(self, episode: sqlite3.Row, most: int) -> list[dict[str, Any]]:
        """The episode's group, itself included. An evaluation numbers its groups afresh at each step."""
        rows = self._db.execute(
            f"SELECT * FROM episodes INDEXED BY episodes_by_group WHERE {_SAME_GROUP}"
            " ORDER BY id != :id, id LIMIT :most",
            dict(episode) | {"most": most},
        )
        return sorted((plain_row(row, self._db.execute) for row in rows), key=lambda row: row["id"])

    def group_totals(self, episode: sqlite3.Row) -> Totals:
        query = f"SELECT {_TOTALS} FROM episodes INDEXED BY episodes_by_group WHERE {_SAME_GROUP}"
        return Totals(*self._db.execute(query, dict(episode)).fetchone())

    def summaries(self, filters: Filter) -> list[sqlite3.Row]:
        """The matching episodes without their content, oldest first."""
        where, values = filters.as_sql()
        columns = f'id, "group", state, reward, {STEP} AS step, {COUNTED} AS counted'
        query = f"SELECT {columns} FROM {_INDEXED} WHERE {where} ORDER BY id"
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
        query = f"SELECT reward, audit FROM {_INDEXED} WHERE {where} AND {COUNTED} AND audit NOT NULL"
        return self._db.execute(f"{query} ORDER BY id DESC LIMIT {most:d}", values).fetchall()

    def _excluded(self, content: Content) -> bytes:
        """A byte for each rowid from 1, which is 1 if the text index rules that row out."""
        excluded = bytearray()
        for rowids in ranges_without(self._db, content.indexed_texts):
            excluded += bytes(max(0, rowids.start - 1 - len(excluded)))
            excluded[rowids.start - 1 :] = b"\1" * len(rowids)
        return bytes(excluded)

    def _candidates(
        self, filters: Filter, order: Order, after: Cursor | None, limit: int, excluded: bytes
    ) -> list[Any]:
        """Each is a rowid, then a cursor."""
        key = _KEYS[order]
        where, values = filters.as_sql()
        where += f" AND {key} NOT NULL"
        if excluded:
            where += " AND substr(:excluded, rowid, 1) != x'01'"
            values["excluded"] = excluded
        if after:
            values |= {"key": after[0], "id": after[1]}
            by_id = {"newest": "id < :id", "oldest": "id > :id"}
            where += f" AND {by_id.get(order, f'({key}, -id) > (:key, -:id)')}"
        query = f"SELECT rowid, {key} AS key, id FROM {_INDEXED} WHERE {where}"
        query += " ORDER BY id" if order == "oldest" else " ORDER BY id DESC"
        if key != "id":  # fed with the newest first, the sorter rejects most ties with one comparison
            query = f"SELECT * FROM ({query} LIMIT -1) ORDER BY key, id DESC"
        return self._db.execute(f"{query} LIMIT {limit:d}", values).fetchall()

    def _prefilter(self, rowids: list[int], content: Content) -> set[int]:
        query = "SELECT rowid FROM episodes WHERE rowid IN (SELECT value FROM json_each(:rowids))"
        may_match = f"(details LIKE :like OR task_id LIKE :like) AND ({_HAS_PROBLEM[content.problem]})"
        query += f" AND ({IS_IN_FILE} OR {may_match})"
        values = {"rowids": json.dumps(rowids), "like": content.like}
        return {rowid for (rowid,) in self._db.execute(query, values)}

    def _load(self, rowid: int) -> dict[str, Any] | None:
        """None if retention has just deleted it."""
        row = self._db.execute("SELECT * FROM episodes WHERE rowid = ?", (rowid,)).fetchone()
        return plain_row(row, self._db.execute) if row else None
