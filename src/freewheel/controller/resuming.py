"""Gives the scheduler back the groups that a stop or a crash left open."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from freewheel.controller.group_tasks import GroupTasks
from freewheel.playing.turn_logs import TurnLogs
from freewheel.records import Episode, Task
from freewheel.rollout.continuation.log import TurnLog
from freewheel.rollout.runner import RolloutRunner
from freewheel.schedule.groups import Slot
from freewheel.schedule.scheduler import Cursor, RestoredEpisode, Scheduler
from freewheel.startup.task_state import CURSOR_KEY
from freewheel.store.continuation.turn_logs import LogEntry
from freewheel.store.database import Database
from freewheel.store.ledger import Ledger, OpenGroup

DROPPED_NOTE = "dropped_while_running"
"""The episodes that must not go on, although a rollout worker may not have deleted their logs yet."""


def read_cursor(database: Database) -> Cursor:
    return Cursor(**database.note(CURSOR_KEY, {}))


@dataclass
class KeptEpisodes:
    """What the rollout loop takes over from before a resume."""

    finished: dict[Slot, Episode] = field(default_factory=dict)
    unfinished: dict[Slot, tuple[Episode, TurnLog]] = field(default_factory=dict)
    """They go on from their logs once their groups are admitted."""


@dataclass
class GroupRestorer:
    """Decides which of an open group's episodes still fit the run's tasks, code and settings."""

    scheduler: Scheduler
    runners: Mapping[str, RolloutRunner]
    tasks: GroupTasks
    ledger: Ledger
    turn_logs: TurnLogs | None

    def restore(self, step: int, changed: Collection[str], dropped: Collection[int]) -> KeptEpisodes:
        """`changed` has `source/<name>` for each source whose tasks the resume may have edited."""
        open_groups = self.ledger.reopen(step)
        edited: dict[str, dict[str, Task]] = {}
        for source, runner in self.runners.items():
            if f"source/{source}" in changed:
                stored_tasks = [stored.task for stored in open_groups if stored.source == source]
                edited[source] = _edited_tasks(stored_tasks, runner.task_source.tasks)
        logs = self.turn_logs.stored() if self.turn_logs else {}
        usable = {episode: log for episode, log in logs.items() if episode not in dropped}
        kept = KeptEpisodes()
        for stored in open_groups:
            self._restore_group(stored, edited.get(stored.source, {}).get(stored.task.id), usable, kept)
        if self.turn_logs:
            self.turn_logs.delete(logs.keys() - {slot.id for slot in kept.unfinished}, at_once=True)
        return kept

    def _restore_group(
        self, stored: OpenGroup, edited_task: Task | None, logs: Mapping[int, LogEntry], kept: KeptEpisodes
    ) -> None:
        if edited_task is None:
            task = stored.task
            # A group's rewards are compared with each other, so all must come from the reward as it is now.
            reward_version = self.runners[stored.source].task_source.reward_version
            finished = [episode for episode in stored.finished if episode.reward_version == reward_version]
        else:
            task = edited_task
            finished = []
            self.ledger.open_group(stored.id, stored.source, task)
        outdated = {episode.id for episode in stored.finished} - {episode.id for episode in finished}
        self.ledger.set_final_state(outdated, "stale")
        restored = [
            RestoredEpisode(episode.id, episode.oldest_version, episode.reward or 0.0) for episode in finished
        ]
        unfinished = self._continuable(stored, logs) if logs and edited_task is None else []
        self.ledger.take_up_again([episode for episode, _ in unfinished])
        restored += [RestoredEpisode(episode.id, log.oldest_version, None) for episode, log in unfinished]
        group = self.scheduler.restore(stored.id, stored.source, restored)
        self.tasks.restore(group, task)
        kept.finished.update(zip(group.slots[: len(finished)], finished, strict=True))
        kept.unfinished.update(zip(group.slots[len(finished) :], unfinished, strict=True))

    def _continuable(self, stored: OpenGroup, logs: Mapping[int, LogEntry]) -> list[tuple[Episode, TurnLog]]:
        assert self.turn_logs is not None
        runner = self.runners[stored.source]
        continuable = []
        for episode_id in self.ledger.cut_short(stored.id):
            log = self.turn_logs.log_for(episode_id, stored.source, logs.get(episode_id))
            # After a power cut, the log may have tokens from a step that episodes.db has lost.
            if runner.can_continue(log) and log.newest_version <= self.scheduler.batches_taken:
                continuable.append((Episode(stored.task, episode_id, stored.source, stored.id), log))
        return continuable


def _edited_tasks(stored: Sequence[Task], current: Sequence[Task]) -> dict[str, Task]:
    """By id, the rows that have taken the place of stored ones."""
    stored_ids = {task.id for task in stored}
    same_id = [task for task in current if "id" in task and task.id in stored_ids]
    replaced_ids = {task.id for task in stored if task not in same_id}
    return {task.id: task for task in same_id if task.id in replaced_ids}
