"""Accounts for every episode from its start to its one final state, across crashes too."""

import json
import math
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from freewheel.records import Episode, FinalState, Task
from freewheel.store import offered_tools, text_index
from freewheel.store.database import Database
from freewheel.store.episode_files.layout import remove_blocks
from freewheel.store.episode_files.rows import location_in
from freewheel.store.episodes import (
    EVALUATED,
    LOWEST_REWARD,
    SECRETS,
    WAITING,
    details_with_images,
    episode_columns,
    group_reward_columns,
    pack_tree,
    read_episode,
    tool_entry,
    with_group_reward,
)
from freewheel.store.images import add_images

_TRAINING = "evaluation = ''"
CUT_SHORT = "the run was cut short"


@dataclass(frozen=True)
class OpenGroup:
    """A group that was admitted but not yet trained on when the run stopped. A resume completes it."""

    id: int
    source: str
    task: Task
    finished: list[Episode]


class Ledger:
    """The stored state of every episode, so that each one that starts ends in exactly one final state."""

    def __init__(self, database: Database) -> None:
        self._db = database

    @property
    def started(self) -> int:
        return int(self._db.note("started", 0))

    def start(self, episodes: Sequence[Episode]) -> None:
        rows = [(episode.id, episode.source, episode.task.id, episode.group) for episode in episodes]
        with self._db.transaction() as db:
            db.executemany("INSERT INTO running VALUES (?, ?, ?, ?)", rows)
            self._db.set_note("started", self.started + len(rows))

    def end(self, episodes: Iterable[tuple[Episode, str]], step: int) -> None:
        """Write episodes that have started, each with its state."""
        with self._db.transaction() as db:
            for episode, state in episodes:
                if db.execute("DELETE FROM running WHERE id = ?", (episode.id,)).rowcount:
                    self._insert("", episode, state, step)

    def revise(self, episodes: Iterable[Episode]) -> None:
        """Store the reward, `info` and error that episodes have once their group is scored together."""
        query = f"SELECT rowid, details FROM episodes WHERE {_TRAINING} AND id = ?"
        with self._db.transaction() as db:
            for episode in episodes:
                columns = group_reward_columns(episode)
                if columns[SECRETS]:
                    self._db.make_private()
                rowid, stored = db.execute(query, (episode.id,)).fetchone()
                db.execute(
                    "UPDATE episodes SET reward = ?, details = ? WHERE rowid = ?",
                    (episode.reward, with_group_reward(stored, columns["details"]), rowid),
                )
                add_images(db.execute, "", episode.id, columns["images"])
                if location_in(stored) is None:
                    self._db.text_index.extend(rowid, text_index.lines_in([episode.info, episode.error]))

    def revise_traces(self, episodes: Iterable[Episode]) -> None:
        """Store the scores that a teacher has given them since they ended."""
        rows = [(pack_tree(episode), episode.id) for episode in episodes]
        with self._db.transaction() as db:
            db.executemany(f"UPDATE episodes SET traces = ? WHERE {_TRAINING} AND id = ?", rows)

    def set_final_state(self, ids: Iterable[int], state: FinalState, trained_step: int | None = None) -> None:
        with self._db.transaction() as db:
            db.executemany(
                f"UPDATE episodes SET state = ?, trained_step = ? WHERE {_TRAINING} AND id = ?",
                [(state, trained_step, episode) for episode in ids],
            )

    def drop(self, episode: int, state: FinalState, step: int) -> None:
        """Take a finished episode out of the buffer. The metrics of the step after `step` count it."""
        with self._db.transaction() as db:
            query = f"UPDATE episodes SET state = ?, step = ? WHERE {_TRAINING} AND id = ?"
            db.execute(query, (state, step, episode))

    def add_evaluated(self, episodes: Sequence[Episode], step: int, evaluation: str) -> None:
        """Store an evaluation's episodes, replacing any that an interrupted attempt at it left."""
        with self._db.transaction() as db:
            db.execute("DELETE FROM episodes WHERE step = ? AND +evaluation = ?", (step, evaluation))
            for episode in episodes:
                self._insert(evaluation, episode, EVALUATED, step)

    def put_evaluated(self, episode: Episode, state: str, step: int, evaluation: str) -> None:
        """Store one episode of an evaluation, in place of any with its id."""
        with self._db.transaction() as db:
            db.execute("DELETE FROM episodes WHERE evaluation = ? AND id = ?", (evaluation, episode.id))
            self._insert(evaluation, episode, state, step)

    def next_evaluated_id(self) -> int:
        query = "SELECT coalesce(max(id) + 1, 0) FROM episodes WHERE evaluation > ''"
        return int(self._db.execute(query).fetchone()[0])

    def open_group(self, group: int, source: str, task: Task) -> None:
        with self._db.transaction() as db:
            db.execute(
                "INSERT OR REPLACE INTO open_groups VALUES (?, ?, ?)", (group, source, _task_to_json(task))
            )

    def close_groups(self, groups: Iterable[int]) -> None:
        with self._db.transaction() as db:
            db.executemany("DELETE FROM open_groups WHERE id = ?", [(group,) for group in groups])

    def reopen(self, step: int) -> list[OpenGroup]:
        """The groups that a stop or a crash left open. Their finished episodes are `waiting` again."""
        with self._db.transaction() as db:
            self.abandon(step)
            groups = []
            for group, source, task in db.execute("SELECT * FROM open_groups ORDER BY id").fetchall():
                rows = db.execute(
                    "UPDATE episodes SET state = ? WHERE \"group\" = ? AND +evaluation = ''"
                    " AND state = 'unused' AND reward NOT NULL RETURNING *",
                    (WAITING, group),
                ).fetchall()
                finished = sorted(map(self._read, rows), key=lambda episode: episode.id)
                groups.append(OpenGroup(group, source, _task_from_json(task), finished))
        return groups

    def take_up_again(self, episodes: Sequence[Episode]) -> None:
        """Make episodes that were cut short running again. They were counted when they first started."""
        rows = [(episode.id, episode.source, episode.task.id, episode.group) for episode in episodes]
        with self._db.transaction() as db:
            db.executemany(f"DELETE FROM episodes WHERE {_TRAINING} AND id = ?", [row[:1] for row in rows])
            db.executemany("INSERT INTO running VALUES (?, ?, ?, ?)", rows)

    def cut_short(self, group: int) -> list[int]:
        """The ids of an open group's episodes that were still running at a stop or a crash."""
        query = "SELECT id FROM episodes WHERE \"group\" = ? AND +evaluation = '' AND state = 'unused'"
        return [
            episode for (episode,) in self._db.execute(f"{query} AND reward IS NULL ORDER BY id", (group,))
        ]

    def abandon(self, step: int) -> None:
        """Mark as unused what is still running or waiting."""
        with self._db.transaction() as db:
            running = [
                Episode(Task({"id": task_id}), episode, source, group, error=CUT_SHORT)
                for episode, source, task_id, group in db.execute("SELECT * FROM running")
            ]
            self.end([(episode, "unused") for episode in running], step)
            db.execute("UPDATE episodes SET state = 'unused' WHERE state = ?", (WAITING,))

    def episodes(self, ids: Iterable[int]) -> list[Episode]:
        query = f"SELECT * FROM episodes WHERE {_TRAINING} AND id = ?"
        return [self._read(self._db.execute(query, (episode,)).fetchone()) for episode in ids]

    def sample(self, first: int, last: int, count: int, source: str | None, evaluation: str) -> list[Episode]:
        """Up to `count` episodes, spread evenly over those that ended from step `first` to `last`."""
        query = "SELECT rowid FROM episodes WHERE step BETWEEN ? AND ? AND +evaluation = ?"
        query += " AND source = coalesce(?, source)"
        rows = self._db.execute(query, (first, last, evaluation, source)).fetchall()
        stride = max(1, math.ceil(len(rows) / count))
        query = "SELECT * FROM episodes WHERE rowid = ?"
        return [self._read(self._db.execute(query, tuple(row)).fetchone()) for row in rows[::stride]]

    def last_reward_version(self, source: str) -> str | None:
        """The reward version of the source's latest scored episode."""
        query = f"SELECT details FROM episodes WHERE {_TRAINING} AND source = ? AND reward NOT NULL"
        row = self._db.execute(f"{query} ORDER BY id DESC LIMIT 1", (source,)).fetchone()
        return json.loads(row[0])["reward_version"] if row else None

    def lowest_reward(self, evaluation: str) -> float:
        return float(self._db.execute(LOWEST_REWARD, (evaluation,)).fetchone()[0])

    def last_scored(self, evaluation: str, count: int) -> list[Episode]:
        query = "SELECT * FROM episodes WHERE evaluation = ? AND reward NOT NULL ORDER BY id DESC LIMIT ?"
        return [*map(self._read, self._db.execute(query, (evaluation, count)))]

    def last_successes(self, source: str, count: int, tool: str | None = None) -> list[int]:
        """The ids of a source's latest episodes that were scored with no error, and called `tool`."""
        query = f"SELECT id FROM episodes WHERE {_TRAINING} AND source = ? AND reward NOT NULL"
        query += " AND instr(tools, ?) AND json_extract(details, '$.error') IS NULL ORDER BY id DESC LIMIT ?"
        rows = self._db.execute(query, (source, "" if tool is None else tool_entry(tool), count))
        return [episode for (episode,) in rows]

    def last_played_tasks(self, name: str, *, of_evaluation: bool) -> Iterator[Task]:
        """Each task of a source or an evaluation, as it was in its latest scored episode."""
        scope = "evaluation = ?" if of_evaluation else f"{_TRAINING} AND source = ?"
        latest = f"SELECT max(rowid) FROM episodes WHERE {scope} AND reward NOT NULL GROUP BY task_id"
        query = f"SELECT evaluation, id, details FROM episodes WHERE rowid IN ({latest})"
        rows = self._db.execute(query, (name,))
        return (Task(details_with_images(row, self._db.execute)["task"]) for row in rows)

    def skipped_tasks(self) -> set[tuple[str, str]]:
        query = "SELECT DISTINCT source, task_id FROM episodes WHERE state = 'filtered' AND reward IS NULL"
        return {(source, task) for source, task in self._db.execute(query)}

    def prune(self, through_step: int, keep_ids: Sequence[int]) -> None:
        """Delete the episodes that were trained on or dropped by `through_step`.

        The counts still include them.
        """
        with self._db.transaction() as db:
            deleted = db.execute(
                "DELETE FROM episodes WHERE step < ?1 AND state != ?2 AND coalesce(trained_step, 0) <= ?1"
                " AND (evaluation != '' OR id NOT IN (SELECT value FROM json_each(?3))) RETURNING state",
                (through_step, WAITING, json.dumps(keep_ids)),
            )
            pruned = Counter(state for (state,) in deleted)
            self._db.set_note("pruned", pruned + Counter(self._db.note("pruned", {})))
            db.execute(text_index.PRUNE)

    def remove_unused_files(self, run: Path) -> None:
        """Call it once `prune` is committed. A worker may have written what is still `running` here."""
        has_row = f"SELECT 1 FROM episodes WHERE {_TRAINING} AND id >= ?1 AND id < ?2"
        query = f"{has_row} UNION ALL SELECT 1 FROM running WHERE id >= ?1 AND id < ?2 LIMIT 1"

        def is_needed(ids: range) -> bool:
            return self._db.execute(query, (ids.start, ids.stop)).fetchone() is not None

        self._db.flush()  # or a power cut could bring back rows whose files are gone
        remove_blocks(run, is_needed)

    def add_notes(self, notes: dict[str, str]) -> None:
        """Those that episodes refer to."""
        for note in notes.items():
            self._db.execute(offered_tools.STORE, note)

    def buffer_depth(self) -> tuple[int, int]:
        """How many finished episodes wait in the buffer, and how many are running."""
        waiting, running = self._db.execute(
            "SELECT count(*), (SELECT count(*) FROM running) FROM episodes INDEXED BY episodes_by_group"
            ' WHERE "group" IN (SELECT id FROM open_groups) AND state = ?',
            (WAITING,),
        ).fetchone()
        return waiting, running

    def counts(self) -> dict[str, int]:
        """Whatever has no final state yet counts as unused."""
        counts = Counter(self._db.note("pruned", {}))
        for state, count in self._db.execute("SELECT state, count(*) FROM episodes GROUP BY 1"):
            counts["unused" if state == WAITING else state] += count
        counts["unused"] += self._db.execute("SELECT count(*) FROM running").fetchone()[0]
        return {"started": self.started} | {state: counts[state] for state in get_args(FinalState)}

    def _read(self, row: sqlite3.Row) -> Episode:
        return read_episode(row, self._db.execute)

    def _insert(self, evaluation: str, episode: Episode, state: str, step: int) -> None:
        columns = episode_columns(episode)
        if columns[SECRETS]:
            self._db.make_private()
        self.add_notes(columns["notes"])
        inserted = self._db.execute(
            "INSERT INTO episodes VALUES (:evaluation, :id, :source, :task_id, :group, :state, :ending,"
            " :step, NULL, :reward, :audit, :tools, :details, :traces)",
            columns | {"evaluation": evaluation, "state": state, "step": step},
        )
        add_images(self._db.execute, evaluation, episode.id, columns["images"])
        assert inserted.lastrowid is not None
        if episode.brief:
            self._db.text_index.skip(inserted.lastrowid)
            return
        stored = json.loads(columns["details"]) | {"task_id": columns["task_id"]}
        self._db.text_index.add(inserted.lastrowid, text_index.lines_of(stored))


def _task_to_json(task: Task) -> str:
    """The task's row, together with its id if the row alone doesn't give that."""
    return json.dumps(dict(task) if Task(task).id == task.id else [dict(task), task.id])


def _task_from_json(text: str) -> Task:
    packed = json.loads(text)
    return Task(*packed) if isinstance(packed, list) else Task(packed)
