"""The redo log: a step's inputs are recorded before it trains, and its metrics once it is done."""

import json
from typing import Any

from freewheel.records import StepRecord
from freewheel.store.database import Database
from freewheel.store.ledger import Ledger


class StepLog:
    """The recorded steps. Replaying them on top of a checkpoint rebuilds any later version of the weights."""

    def __init__(self, database: Database) -> None:
        self._db = database
        self.ledger = Ledger(database)

    @property
    def done(self) -> int:
        """The number of steps that are done. One more may have been recorded."""
        query = "SELECT step FROM steps WHERE metrics NOT NULL ORDER BY step DESC LIMIT 1"
        row = self._db.execute(query).fetchone()
        return int(row[0]) if row else 0

    @property
    def pending(self) -> StepRecord | None:
        """The step that was recorded, and that a crash kept from being done."""
        return self.find(self.done + 1)

    @property
    def recorded(self) -> int:
        """The number of steps that are done or pending."""
        return self.done + bool(self.pending)

    def has_episodes(self, record: StepRecord) -> bool:
        query = (
            "SELECT count(*) FROM episodes WHERE evaluation = '' AND id IN (SELECT value FROM json_each(?))"
        )
        (stored,) = self._db.execute(query, (json.dumps(record.episodes),)).fetchone()
        return bool(stored == len(record.episodes))

    def record(self, record: StepRecord) -> None:
        """From here on the step's groups belong to it, and no crash puts them back in the buffer."""
        with self._db.transaction() as db:
            db.execute(
                "INSERT OR REPLACE INTO steps VALUES (?, ?, NULL)", (record.step, json.dumps(vars(record)))
            )
            self.ledger.close_groups(set(record.groups))

    def commit(self, record: StepRecord, row: dict[str, Any]) -> None:
        with self._db.transaction() as db:
            db.execute("UPDATE steps SET metrics = ? WHERE step = ?", (json.dumps(row), record.step))
            self.ledger.set_final_state(record.episodes, "trained", record.step)

    def begin_after(self, row: dict[str, Any]) -> None:
        """Start a fork's log after the step with these metrics. That step has no record to replay."""
        with self._db.transaction() as db:
            db.execute("INSERT INTO steps VALUES (?, 'null', ?)", (row["step"], json.dumps(row)))

    def find(self, step: int) -> StepRecord | None:
        row = self._db.execute("SELECT record FROM steps WHERE step = ?", (step,)).fetchone()
        if row is None or row[0] == "null":
            return None
        record = StepRecord(**json.loads(row[0]))
        # JSON has turned the tuples into lists.
        for update in record.updates:
            for micro_batch in update:
                micro_batch[:] = [(episode, trace) for episode, trace in micro_batch]
        record.probe = (record.probe[0], record.probe[1]) if record.probe else None
        return record

    def rows(self, after: int) -> list[dict[str, Any]]:
        query = "SELECT metrics FROM steps WHERE step > ? AND metrics NOT NULL ORDER BY step"
        return [json.loads(text) for (text,) in self._db.execute(query, (after,))]

    def time_of(self, step: int) -> float:
        query = "SELECT json_extract(metrics, '$.time') FROM steps WHERE step = ?"
        row = self._db.execute(query, (step,)).fetchone()
        return float(row[0] or 0) if row else 0.0

    def prune(self, through_step: int) -> None:
        with self._db.transaction() as db:
            db.execute("DELETE FROM steps WHERE step < ?", (through_step,))  # the last says how many are done
            pending = self.pending
            self.ledger.prune(through_step, keep_ids=pending.episodes if pending else [])
