"""Lets a search skip most episodes: each block of rows has one copy of every distinct line of their text.

Episodes repeat their prompts and many tool results, so this is much less to read than the rows. A row that no
block covers is searched directly. Such are the newest, those that an earlier release stored, and those of
rollout workers, whose text the controller never sees.
"""

import sqlite3
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args

CallProblem = Literal["any", "error", "fault", "invalid"]

BLOCK_BYTES = 2**18
BLOCK_ROWS = 1024
BLOCKS_PER_READ = 32
SCHEMA = """
CREATE TABLE IF NOT EXISTS text_index (
    first INTEGER PRIMARY KEY,  -- this and the next are rowids of `episodes`
    last INTEGER NOT NULL,
    lines BLOB NOT NULL
);
"""
PRUNE = "DELETE FROM text_index WHERE NOT EXISTS (SELECT 1 FROM episodes WHERE rowid BETWEEN first AND last)"
_OTHER_FIELDS = ("task", "task_id", "info", "error", "audit_error", "touched")


def searched_texts(episode: Mapping[str, Any]) -> list[str]:
    """The values of a stored episode that a search for text covers, in the order in which it tries them."""
    messages = episode["messages"]
    contents = [(message.get("reasoning_content"), message.get("content")) for message in messages]
    calls = [call.get("function") for message in messages for call in message.get("tool_calls") or ()]
    arguments = [call["arguments"] for call in episode["tool_calls"]]
    texts = _texts_in([contents, calls, arguments, [episode[name] for name in _OTHER_FIELDS]])
    for sub_episode in episode.get("sub_episodes", ()):
        texts += searched_texts(sub_episode)
    return texts


def _texts_in(nested: Any) -> list[str]:
    texts = []
    stack = [nested]
    while stack:
        value = stack.pop()
        if isinstance(value, str):
            texts.append(value)
        elif isinstance(value, dict):
            stack += reversed(value.values())
        elif isinstance(value, list | tuple):
            stack += reversed(value)
        elif value is not None:
            texts.append(str(value))
    return texts


def all_calls(episode: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The tool calls of a stored episode and of its sub-episodes."""
    yield from episode["tool_calls"]
    for sub_episode in episode.get("sub_episodes", ()):
        yield from all_calls(sub_episode)


def problems_of(call: Mapping[str, Any]) -> list[CallProblem]:
    problems: list[CallProblem] = []
    if call["error"]:
        problems.append("error")
    if call["fault"]:
        problems.append("fault")
    if not call["valid"]:
        problems.append("invalid")
    return ["any", *problems] if problems else []


def problem_line(problem: CallProblem, tool: str) -> str:
    """Stands in the index for a call with that problem. A search for a word doesn't match its start."""
    return f"\0{get_args(CallProblem).index(problem):c}{tool}"


def lines_of(episode: Mapping[str, Any]) -> set[bytes]:
    texts = searched_texts(episode)
    for call in all_calls(episode):
        texts += [problem_line(problem, call["name"]) for problem in problems_of(call)]
    return set(_fold("\n".join(texts)))


def lines_in(nested: Any) -> set[bytes]:
    return set(_fold("\n".join(_texts_in(nested))))


class TextIndexWriter:
    """Collects the lines of consecutive rows, and stores them once they fill a block."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._first = 0
        self._next = 0
        self._lines: set[bytes] = set()
        self._bytes = 0

    def add(self, rowid: int, lines: set[bytes]) -> None:
        """Call it in the transaction that inserts the row."""
        if not self._first <= rowid <= self._next:
            # SQLite uses a rowid again after the newest rows have been deleted.
            self._db.execute("DELETE FROM text_index WHERE last >= ?", (rowid,))
            self._begin_block(rowid)
        new_lines = lines - self._lines
        self._lines |= new_lines
        self._bytes += sum(map(len, new_lines))
        self._next = rowid + 1
        if self._bytes >= BLOCK_BYTES or self._next - self._first >= BLOCK_ROWS:
            block = (self._first, rowid, b"\n".join(self._lines))
            self._db.execute("INSERT OR REPLACE INTO text_index VALUES (?, ?, ?)", block)
            self._begin_block(self._next)

    def skip(self, rowid: int) -> None:
        """As `add`, for a row that no block may cover."""
        if rowid != self._next:
            self._db.execute("DELETE FROM text_index WHERE last >= ?", (rowid,))
        self._begin_block(rowid + 1)

    def extend(self, rowid: int, lines: set[bytes]) -> None:
        """Add lines to a row that was added before."""
        if self._first <= rowid < self._next:
            self._bytes += sum(map(len, lines - self._lines))
            self._lines |= lines
            return
        self._db.execute(
            "UPDATE text_index SET lines = CAST(lines || ?1 AS BLOB)"
            " WHERE first = (SELECT max(first) FROM text_index WHERE first <= ?2)",
            (b"\n" + b"\n".join(lines), rowid),
        )

    def _begin_block(self, rowid: int) -> None:
        self._first = rowid
        self._next = rowid
        self._lines = set()
        self._bytes = 0


def ranges_without(db: sqlite3.Connection, texts: list[str]) -> Iterator[range]:
    """Ranges of rowids, in order, in which no episode has all of `texts`."""
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'text_index'").fetchone():
        return
    wanted = _fold("\n".join(texts))
    query = (
        f"SELECT first, last, lines FROM text_index WHERE first > ? ORDER BY first LIMIT {BLOCKS_PER_READ}"
    )
    blocks = db.execute(query, (0,)).fetchall()
    while blocks:
        for first, last, lines in blocks:
            if not all(line in lines for line in wanted):
                yield range(first, last + 1)
        blocks = db.execute(query, (blocks[-1][0],)).fetchall()


def _fold(text: str) -> list[bytes]:
    return text.casefold().encode(errors="surrogatepass").split(b"\n")
