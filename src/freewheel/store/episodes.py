"""Episodes as rows of episodes.db, and reading them without disturbing a run."""

import json
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from itertools import filterfalse
from pathlib import Path
from typing import Any, Literal

from freewheel.context.edits import new_messages
from freewheel.image import images_in
from freewheel.jsonable import as_json
from freewheel.records import AddedTool, Brief, Episode, FileLocation, Task, ToolCall, Trace
from freewheel.redaction import KNOWN, Secrets
from freewheel.store import offered_tools
from freewheel.store.blobs import pack_traces, unpack_traces
from freewheel.store.episode_files.layout import Text, file_of, read_text, read_traces_blob
from freewheel.store.episode_files.rows import LOCATION, Query, details_of, location_in, traces_of
from freewheel.store.episode_files.writer import PackedEpisode
from freewheel.store.images import image_urls, put_back_images, take_out_images, urls_of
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
    *("error", "audit_error", "traceback", "context_edits"),
)
SECRETS = "secrets"
"""The key that lists the secrets which an episode quotes, since a reader may not have the run's variables."""
SUB_EPISODES = "sub_episodes"
"""They are stored inside their root's row, so that a tree is written, read and deleted whole."""
TRACE_COUNT = "trace_count"
"""How many of the row's traces are a sub-episode's."""
ROWS_AT_ONCE = 64
LOWEST_REWARD = "SELECT coalesce(min(reward), 0.0) FROM episodes WHERE evaluation = ?"
"""The lowest reward that an evaluation has given, or 0 if it has given none."""
_TRACE_FIELDS = ("tokens", "action_mask", "logprobs", "versions")
_COLUMNS = ("id", "source", "group", "ending", "reward", "audit")
_OF_SUB_EPISODE = ("agent", "spawned_at", "model", "is_trained")
OF_GROUP_REWARD = ("reward_parts", "group_parts", "turn_rewards", "info", "error", "traceback")


def episode_columns(episode: Episode) -> dict[str, Any]:
    if episode.brief:
        content = _brief_content(episode, episode.brief)
    else:
        notes: dict[str, str] = {}
        content = _text_content(_details(episode, notes), notes) | {"traces": pack_tree(episode)}
    tool_names = sorted({call.name for member in episode.tree() for call in member.tool_calls})
    return _key_columns(episode) | content | {"tools": "".join(map(tool_entry, tool_names))}


def group_reward_columns(episode: Episode) -> dict[str, Any]:
    """As `episode_columns`, with details that have only what a group's reward can change."""
    details = {name: getattr(episode, name) for name in OF_GROUP_REWARD}
    for name in ("group_parts", "traceback"):
        if not details[name]:
            del details[name]
    return _text_content(details, {})


def pack_episode(episode: Episode) -> tuple[PackedEpisode, dict[str, str]]:
    """For a rollout worker's file. The notes that it refers to have to go into episodes.db."""
    columns = episode_columns(episode)
    images = {image.digest: image.data for image in columns["images"]}
    text = Text(json.dumps(_key_columns(episode)), columns["details"], images)
    return PackedEpisode(episode.id, text.packed(), columns["traces"], columns[SECRETS]), columns["notes"]


def read_from_file(run: Path, location: FileLocation) -> Episode:
    """As it was when it ended, without what its row has gained since. It doesn't open episodes.db."""
    text = read_text(run, location)
    stored = json.loads(put_back_images(text.details, urls_of(text.images))) | json.loads(text.columns)
    return _with_traces(stored, read_traces_blob(run, location))


def _key_columns(episode: Episode) -> dict[str, Any]:
    return {name: getattr(episode, name) for name in _COLUMNS} | {"task_id": episode.task.id}


def _text_content(fields: dict[str, Any], notes: dict[str, str]) -> dict[str, Any]:
    details, images = take_out_images(_to_json(fields))
    secrets = KNOWN.found_in_json(details + "".join(notes.values()))
    if secrets:
        details = json.dumps(json.loads(details) | {SECRETS: secrets})
    return {"details": details, "images": images, SECRETS: secrets, "notes": notes}


def _brief_content(episode: Episode, brief: Brief) -> dict[str, Any]:
    details: dict[str, Any] = {
        LOCATION: brief.location,
        "error": episode.error,
        "reward_version": episode.reward_version,
    }
    if brief.secrets:
        details[SECRETS] = brief.secrets
    return {"details": json.dumps(details), "traces": b"", "images": (), SECRETS: brief.secrets, "notes": {}}


def pack_tree(episode: Episode) -> bytes:
    """The traces of an episode and of all that it spawned."""
    return pack_traces([trace for member in episode.tree() for trace in member.traces])


def with_group_reward(stored: str, scored: str) -> str:
    """Stored details, with what a group reward has changed in those of the same episode.

    An episode that was read back lacks its tools, and may quote a secret that only an earlier process knew.
    """
    details = json.loads(stored)
    new = json.loads(scored)
    details |= {name: new[name] for name in OF_GROUP_REWARD if name in new}
    if "group_parts" not in new:
        details.pop("group_parts", None)
    if SECRETS in new:
        details[SECRETS] = sorted({*details.get(SECRETS, ()), *new[SECRETS]})
    return json.dumps(details)


def tool_entry(name: str) -> str:
    """JSON has no raw line break, so whatever name a model makes up, one entry is never part of another."""
    return f"\n{json.dumps(name)}"


def details_with_images(row: sqlite3.Row, query: Query) -> dict[str, Any]:
    details = details_of(row, query)
    urls = image_urls(query, row["evaluation"], row["id"], details)
    return dict(json.loads(put_back_images(details, urls)))


def read_episode(row: sqlite3.Row, query: Query) -> Episode:
    columns = {name: row[name] for name in (*_COLUMNS, "task_id")}
    return _with_traces(details_with_images(row, query) | columns, traces_of(row, query))


def _with_traces(stored: dict[str, Any], blob: bytes) -> Episode:
    stored.pop(SECRETS, None)
    return _as_episode(stored, iter(traces_by_episode(stored, blob)))


def tree_of(stored: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """`Episode.tree`, for an episode as JSON."""
    yield stored
    for sub_episode in stored.get(SUB_EPISODES, ()):
        yield from tree_of(sub_episode)


def traces_by_episode(stored: dict[str, Any], blob: bytes) -> list[list[Trace]]:
    """Splits a row's traces among the episodes of its tree, in the order of `tree_of`."""
    traces = unpack_traces(blob)
    _, *sub_episodes = tree_of(stored)
    end = len(traces) - sum(sub_episode[TRACE_COUNT] for sub_episode in sub_episodes)
    split = [traces[:end]]
    for sub_episode in sub_episodes:
        split.append(traces[end : end + sub_episode[TRACE_COUNT]])
        end += sub_episode[TRACE_COUNT]
        for trace in split[-1]:
            trace.agent = sub_episode["agent"]
    return split


def _as_episode(details: dict[str, Any], traces_in_order: Iterator[list[Trace]]) -> Episode:
    details["task"] = Task(details["task"], details.pop("task_id"))
    details.pop(TRACE_COUNT, None)
    details.pop(offered_tools.NOTE_KEY, None)
    details["tool_calls"] = [ToolCall(**call) for call in details["tool_calls"]]
    details["added_tools"] = [AddedTool(**tool) for tool in details.get("added_tools", ())]
    traces = next(traces_in_order)
    images = images_in([*details["messages"], *new_messages(details.get("context_edits", ()))])
    for trace in traces:
        trace.images = images
    details[SUB_EPISODES] = [_as_episode(stored, traces_in_order) for stored in details.get(SUB_EPISODES, ())]
    return Episode(**details, traces=traces)


def plain_row(row: sqlite3.Row, query: Query) -> dict[str, Any]:
    """An episode as JSON to show, without its traces or the secrets that it quotes."""
    stored = _plain_columns(row) | json.loads(details_of(row, query))
    return without_secrets(stored, Secrets(stored.pop(SECRETS, ())))


def _plain_columns(row: sqlite3.Row) -> dict[str, Any]:
    return {name: value for name, value in dict(row).items() if name not in ("tools", "details", "traces")}


def quoted_secrets(row: sqlite3.Row) -> list[str]:
    return list(json.loads(row["details"]).get(SECRETS, ()))


def without_secrets(episode: dict[str, Any], secrets: Secrets) -> dict[str, Any]:
    shown = episode | {name: secrets.hide_in(episode[name]) for name in _FREE_TEXT if name in episode}
    if SUB_EPISODES in episode:
        shown[SUB_EPISODES] = [without_secrets(sub_episode, secrets) for sub_episode in episode[SUB_EPISODES]]
        for sub_episode in shown[SUB_EPISODES]:
            sub_episode["task_id"] = secrets.hide(sub_episode["task_id"])
    return shown


@dataclass(frozen=True)
class TraceRows:
    """An episode's traces as plain JSON. Each is made when it is asked for, since it repeats its prefix."""

    traces: list[Trace]

    def __len__(self) -> int:
        return len(self.traces)

    def __getitem__(self, index: int) -> dict[str, Any]:
        trace = self.traces[index]
        row = {name: getattr(trace, name).tolist() for name in _TRACE_FIELDS}
        return row | {"agent": trace.agent} if trace.agent else row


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
            stored = self._with_tools(_plain_columns(row) | details_with_images(row, self._query))
            quoted = stored.pop(SECRETS, ())
            shown = stored if raw else without_secrets(stored, known.including(quoted))
            shown = shown | {"redacted": shown != stored}
            if traces:
                by_episode = traces_by_episode(stored, traces_of(row, self._query))
                for member, own in zip(tree_of(shown), by_episode, strict=True):
                    member["traces"] = TraceRows(own)
            yield shown

    def episode(self, id: int, evaluation: str = "") -> Episode | None:
        rows = self._episodes("evaluation = ? AND id = ?", [evaluation, id])
        return next((read_episode(row, self._query) for row in rows), None)

    def scored(self) -> Iterator[Episode]:
        """The training episodes that their environment gave a reward, with each group's together."""
        rows = self._episodes("""evaluation = '' AND reward NOT NULL ORDER BY "group", id""")
        episodes = (read_episode(row, self._query) for row in rows)
        return (episode for episode in episodes if not episode.error)

    def left_over(self) -> set[int]:
        """The ids of the scored training episodes that went stale, or whose group never left the buffer."""
        query = "SELECT id FROM episodes WHERE evaluation = '' AND reward NOT NULL"
        return {id for (id,) in self._query(f"{query} AND state NOT IN ('trained', 'filtered')")}

    def tasks(self, source: str | None) -> Iterator[dict[str, Any]]:
        """In the order in which they were first solved."""
        query = "SELECT * FROM tasks WHERE source = coalesce(?, source) ORDER BY first_solved NULLS LAST"
        return map(dict, self._query(query, (source,)))

    def lowest_reward(self, evaluation: str) -> float:
        return float(self._query(LOWEST_REWARD, (evaluation,))[0][0])

    def names(self, column: Literal["evaluation", "source"]) -> list[str]:
        return [name for (name,) in self._query(f"SELECT DISTINCT {column} FROM episodes") if name]

    def _with_tools(self, stored: dict[str, Any]) -> dict[str, Any]:
        for member in tree_of(stored):
            name = member.pop(offered_tools.NOTE_KEY, None)
            if name:
                added = member.get("added_tools", [])
                member["tools"] = offered_tools.all_offered(self._tools_note(name), added)
        return stored

    def _episodes(self, where: str, values: Sequence[Any] = ()) -> Iterator[sqlite3.Row]:
        """A few at a time, so that a caller who pauses, as under a pager, holds no lock against the run."""
        rowids = [rowid for (rowid,) in self._query(f"SELECT rowid FROM episodes WHERE {where}", values)]
        query = "SELECT episodes.* FROM json_each(?) AS wanted CROSS JOIN episodes "
        query += "ON episodes.rowid = wanted.value ORDER BY wanted.key"
        for start in range(0, len(rowids), ROWS_AT_ONCE):
            rows = self._query(query, [json.dumps(rowids[start : start + ROWS_AT_ONCE])])
            yield from filterfalse(self._was_pruned, rows)

    def _was_pruned(self, row: sqlite3.Row) -> bool:
        """Retention may have deleted the row and its file while the caller paused."""
        location = location_in(row["details"])
        if location is None or file_of(self._path.parent, location.block, location.writer).exists():
            return False
        return not self._query("SELECT 1 FROM episodes WHERE evaluation = '' AND id = ?", [row["id"]])

    def _query(self, query: str, values: Sequence[Any] = ()) -> list[sqlite3.Row]:
        with closing(open_to_read(self._path)) as db:
            return db.execute(query, values).fetchall()


def _details(episode: Episode, notes: dict[str, str]) -> dict[str, Any]:
    """It adds the notes that the details refer to."""
    tools_note, tools_text = offered_tools.note_of(episode)
    notes[tools_note] = tools_text
    details: dict[str, Any] = {"task": dict(episode.task)}
    details["tool_calls"] = [vars(call) for call in episode.tool_calls]
    details |= {name: getattr(episode, name) for name in _DETAILS} | {offered_tools.NOTE_KEY: tools_note}
    if episode.added_tools:
        details["added_tools"] = [vars(tool) for tool in episode.added_tools]
    if episode.group_parts:
        details["group_parts"] = episode.group_parts
    if episode.branches:
        details["branches"] = episode.branches
    if episode.context_edits:
        details["context_edits"] = episode.context_edits
    if episode.continued:
        details["continued"] = episode.continued
    if episode.second_model_failed:
        details["second_model_failed"] = True
    if episode.traceback:
        details["traceback"] = episode.traceback
    if episode.sub_episodes:
        details[SUB_EPISODES] = [_details(sub_episode, notes) for sub_episode in episode.sub_episodes]
    if episode.agent:
        details |= {name: getattr(episode, name) for name in (*_COLUMNS, *_OF_SUB_EPISODE)}
        details |= {"task_id": episode.task.id, TRACE_COUNT: len(episode.traces)}
    return details


def _to_json(details: dict[str, Any]) -> str:
    try:
        return json.dumps(details, allow_nan=False)
    except (TypeError, ValueError, RuntimeError):
        return json.dumps(_as_plain(details))


def _as_plain(details: dict[str, Any]) -> dict[str, Any]:
    """Field by field, so that one odd value costs no other its form."""
    return {
        name: [*map(_as_plain, value)] if name == SUB_EPISODES else as_json(value)
        for name, value in details.items()
    }
