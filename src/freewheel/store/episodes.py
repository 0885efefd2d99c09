"""Episodes as rows of episodes.db, and reading them without disturbing a run."""

import json
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from freewheel.image import images_in
from freewheel.jsonable import as_json
from freewheel.records import AddedTool, Episode, Task, ToolCall, Trace
from freewheel.redaction import KNOWN, Secrets
from freewheel.store import offered_tools
from freewheel.store.blobs import pack_traces, unpack_traces
from freewheel.store.images import Query, put_back_images, take_out_images
from freewheel.store.reading import open_to_read

WAITING = "waiting"
"""The state of a finished episode in the buffer. No episode is left in it when a run ends."""
EVALUATED = "evaluated"
DROPPED = ("stale", "filtered", "failed")

_DETAILS = (
    *("reward_parts", "turn_rewards", "credits", "reward_version", "audit_error"),
    *("messages", "final_text", "info", "touched", "restarts", "error", "seconds"),
)
_FREE_TEXT = (
    *("task", "messages", "final_text", "tool_calls", "tools", "added_tools", "info", "touched"),
    *("error", "audit_error", "traceback"),
)
SECRETS = "secrets"
"""The key that lists the secrets which an episode quotes, since a reader may not have the run's variables."""
ROWS_AT_ONCE = 64
LOWEST_REWARD = "SELECT coalesce(min(reward), 0.0) FROM episodes WHERE evaluation = ?"
"""The lowest reward that an evaluation has given, or 0 if it has given none."""
_TRACE_FIELDS = ("tokens", "action_mask", "logprobs", "versions")
_COLUMNS = ("id", "source", "group", "ending", "reward", "audit")


def episode_columns(episode: Episode) -> dict[str, Any]:
    tools_note = offered_tools.note_of(episode)
    details, images = take_out_images(_details(episode, tools_note[offered_tools.NOTE_KEY]))
    secrets = KNOWN.found_in_json(details + tools_note["tools_text"])
    if secrets:
        details = json.dumps(json.loads(details) | {SECRETS: secrets})
    tool_names = sorted({call.name for call in episode.tool_calls})
    return {name: getattr(episode, name) for name in _COLUMNS} | {
        "task_id": episode.task.id,
        "details": details,
        "traces": pack_traces(episode.traces),
        "tools": "".join(map(tool_entry, tool_names)),
        "images": images,
        SECRETS: secrets,
        **tools_note,
    }


def tool_entry(name: str) -> str:
    """JSON has no raw line break, so whatever name a model makes up, one entry is never part of another."""
    return f"\n{json.dumps(name)}"


def details_with_images(row: sqlite3.Row, query: Query) -> dict[str, Any]:
    return dict(json.loads(put_back_images(query, row["evaluation"], row["id"], row["details"])))


def read_episode(row: sqlite3.Row, query: Query) -> Episode:
    details = details_with_images(row, query)
    details["task"] = Task(details["task"], row["task_id"])
    details.pop(SECRETS, None)
    details.pop(offered_tools.NOTE_KEY, None)
    details["tool_calls"] = [ToolCall(**call) for call in details["tool_calls"]]
    details["added_tools"] = [AddedTool(**tool) for tool in details.get("added_tools", ())]
    traces = unpack_traces(row["traces"])
    images = images_in(details["messages"])
    for trace in traces:
        trace.images = images
    return Episode(**details, **{name: row[name] for name in _COLUMNS}, traces=traces)


def plain_row(row: sqlite3.Row) -> dict[str, Any]:
    """An episode as JSON to show, without its traces or the secrets that it quotes."""
    stored = _stored_row(row)
    return without_secrets(stored, Secrets(stored.pop(SECRETS, ())))


def _stored_row(row: sqlite3.Row) -> dict[str, Any]:
    columns = {name: value for name, value in dict(row).items() if name not in ("tools", "details", "traces")}
    return columns | dict(json.loads(row["details"]))


def quoted_secrets(row: sqlite3.Row) -> list[str]:
    return list(json.loads(row["details"]).get(SECRETS, ()))


def without_secrets(episode: dict[str, Any], secrets: Secrets) -> dict[str, Any]:
    return episode | {name: secrets.hide_in(episode[name]) for name in _FREE_TEXT if name in episode}


@dataclass(frozen=True)
class TraceRows:
    """An episode's traces as plain JSON. Each is made when it is asked for, since it repeats its prefix."""

    traces: list[Trace]

    def __len__(self) -> int:
        return len(self.traces)

    def __getitem__(self, index: int) -> dict[str, list[Any]]:
        return {name: getattr(self.traces[index], name).tolist() for name in _TRACE_FIELDS}


class EpisodeReader:
    """Reads a run, finished or not, without changing it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._tools_note = lru_cache(64)(lambda name: self._query(offered_tools.READ, [name])[0][0])
        self._query("SELECT 1")

    def close(self) -> None:
        """There is nothing to close: nothing is held open between two queries."""

    def rows(
        self,
        *,
        evaluation: str = "",
        step: int | None = None,
        source: str | None = None,
        state: str | None = None,
        id: int | None = None,
        ids: Sequence[int] | None = None,
        last: int | None = None,
        raw: bool = False,
        secrets: Collection[str] = (),
        traces: bool = True,
    ) -> Iterator[dict[str, Any]]:
        """Episodes as plain JSON, in order. `step` is the step that trained on them or was evaluated.

        Unless `raw`, the secrets that a row quotes are hidden, and its `redacted` is then true.
        So are `secrets`, since a row that an earlier release stored doesn't list its own.
        Without `traces`, the rows lack that key. With it, it holds a `TraceRows`.
        """
        filters = {"evaluation": evaluation, "step" if evaluation else "trained_step": step}
        filters |= {"source": source, "state": state, "id": id}
        given = {column: value for column, value in filters.items() if value is not None}
        where = " AND ".join(f"{column} = ?" for column in given)
        if ids is not None:
            where += " AND id IN (SELECT value FROM json_each(?))"
            given["ids"] = json.dumps(ids)
        if last is not None:
            where = f"rowid IN (SELECT rowid FROM episodes WHERE {where} ORDER BY id DESC LIMIT {int(last)})"
        known = Secrets(secrets)
        for row in self._episodes(f"{where} ORDER BY id", [*given.values()]):
            stored = self._with_tools(_stored_row(row) | details_with_images(row, self._query))
            quoted = stored.pop(SECRETS, ())
            shown = stored if raw else without_secrets(stored, known.including(quoted))
            shown = shown | {"redacted": shown != stored}
            if traces:
                shown["traces"] = TraceRows(unpack_traces(row["traces"]))
            yield shown

    def scored(self) -> Iterator[Episode]:
        """The training episodes that their environment gave a reward, with each group's together."""
        rows = self._episodes("""evaluation = '' AND reward NOT NULL ORDER BY "group", id""")
        episodes = (read_episode(row, self._query) for row in rows)
        return (episode for episode in episodes if not episode.error)

    def tasks(self, source: str | None) -> Iterator[dict[str, Any]]:
        """In the order in which they were first solved."""
        query = "SELECT * FROM tasks WHERE source = coalesce(?, source) ORDER BY first_solved NULLS LAST"
        return map(dict, self._query(query, (source,)))

    def lowest_reward(self, evaluation: str) -> float:
        return float(self._query(LOWEST_REWARD, (evaluation,))[0][0])

    def names(self, column: Literal["evaluation", "source"]) -> list[str]:
        return [name for (name,) in self._query(f"SELECT DISTINCT {column} FROM episodes") if name]

    def _with_tools(self, stored: dict[str, Any]) -> dict[str, Any]:
        name = stored.pop(offered_tools.NOTE_KEY, None)
        if name:
            stored["tools"] = offered_tools.all_offered(self._tools_note(name), stored.get("added_tools", []))
        return stored

    def _episodes(self, where: str, values: Sequence[Any] = ()) -> Iterator[sqlite3.Row]:
        """A few at a time, so that a caller who pauses, as under a pager, holds no lock against the run."""
        rowids = [rowid for (rowid,) in self._query(f"SELECT rowid FROM episodes WHERE {where}", values)]
        query = "SELECT episodes.* FROM json_each(?) AS wanted CROSS JOIN episodes "
        query += "ON episodes.rowid = wanted.value ORDER BY wanted.key"
        for start in range(0, len(rowids), ROWS_AT_ONCE):
            yield from self._query(query, [json.dumps(rowids[start : start + ROWS_AT_ONCE])])

    def _query(self, query: str, values: Sequence[Any] = ()) -> list[sqlite3.Row]:
        with closing(open_to_read(self._path)) as db:
            return db.execute(query, values).fetchall()


def _details(episode: Episode, tools_note: str) -> str:
    details: dict[str, Any] = {"task": dict(episode.task)}
    details["tool_calls"] = [vars(call) for call in episode.tool_calls]
    details |= {name: getattr(episode, name) for name in _DETAILS} | {offered_tools.NOTE_KEY: tools_note}
    if episode.added_tools:
        details["added_tools"] = [vars(tool) for tool in episode.added_tools]
    if episode.branches:
        details["branches"] = episode.branches
    if episode.traceback:
        details["traceback"] = episode.traceback
    try:
        return json.dumps(details, allow_nan=False)
    except (TypeError, ValueError, RuntimeError):
        return json.dumps({name: as_json(value) for name, value in details.items()})
