"""Statistics for each task: its pass rate, whether its groups are mixed, and when it was first solved."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from freewheel.records import Episode
from freewheel.store.database import Database

NEWEST_WEIGHT = 0.7
"""The weight of a task's latest group in the running means."""

_UPDATE = f"""
INSERT INTO tasks VALUES (:source, :task_id, :episodes, :passes, :pass_rate, :mixed, :first_solved)
ON CONFLICT DO UPDATE SET
    episodes = episodes + :episodes,
    passes = passes + :passes,
    pass_rate = CASE
        WHEN :episodes = 0 THEN pass_rate
        WHEN episodes = 0 THEN :pass_rate
        ELSE pass_rate + {NEWEST_WEIGHT} * (:pass_rate - pass_rate)
    END,
    mixed = mixed + {NEWEST_WEIGHT} * (:mixed - mixed),
    first_solved = coalesce(first_solved, :first_solved)
RETURNING first_solved
"""
_ATTEMPT = "INSERT INTO attempts VALUES (:step, :source, :task_id, :episodes, :passes)"


class TaskRecords:
    """Keeps the per-task statistics that the curriculum and the dashboard's task map read."""

    def __init__(self, database: Database) -> None:
        self._db = database

    def add(self, episodes: Sequence[Episode], solved: Mapping[int, bool], step: int) -> int:
        """Record a step's scored episodes. Returns how many tasks they solve for the first time.

        `solved` is by episode id. One that it lacks counts only toward whether its group is mixed.
        """
        groups = defaultdict(list)
        for episode in episodes:
            groups[episode.source, episode.task.id, episode.group].append(episode)
        newly_solved = set()
        with self._db.transaction() as db:
            for (source, task_id, _), group in groups.items():
                passes = [solved[episode.id] for episode in group if episode.id in solved]
                row = {
                    "source": source,
                    "task_id": task_id,
                    "episodes": len(passes),
                    "passes": sum(passes),
                    "pass_rate": fmean(passes or [0]),
                    "mixed": len({episode.reward for episode in group}) > 1,
                }
                if passes:
                    db.execute(_ATTEMPT, row | {"step": step})
                row["first_solved"] = step if any(passes) else None
                ((first_solved,),) = db.execute(_UPDATE, row)
                if first_solved == step:
                    newly_solved.add((source, task_id))
        return len(newly_solved)

    def mixed(self, source: str, task_id: str) -> float | None:
        """How often its recent groups had rewards that differ. None if it has had none."""
        query = "SELECT mixed FROM tasks WHERE source = ? AND task_id = ?"
        row = self._db.execute(query, (source, task_id)).fetchone()
        return None if row is None else float(row[0])
