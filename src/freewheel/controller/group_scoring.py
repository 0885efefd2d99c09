"""Runs the group rewards that the scheduler asks for, beside the episodes."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from freewheel.envs.runtime.faults import EnvFault
from freewheel.playing.pool import RolloutWorkers
from freewheel.records import Episode
from freewheel.rollout.group_reward import add_group_reward
from freewheel.rollout.runner import RolloutRunner
from freewheel.schedule.groups import Group


class _Result(NamedTuple):
    """A fault reaches the episodes only once the result is taken, since until then it may be cancelled."""

    episodes: Sequence[Episode]
    fault: EnvFault | None

    def take(self) -> bool:
        """Returns whether the episodes have their group reward. If not, they all fail."""
        if self.fault is None:
            return True
        for episode in self.episodes:
            episode.reward = None
            episode.error = f"its group's reward failed: {self.fault}"
            episode.traceback = self.fault.traceback
        return False


class GroupScoring:
    """Each group's reward is an asyncio task of its own, so that a slow judge holds up only that group."""

    def __init__(
        self,
        runners: Mapping[str, RolloutRunner],
        on_end: Callable[[], None],
        workers: RolloutWorkers | None = None,
    ) -> None:
        self.tasks: dict[Group, asyncio.Task[_Result]] = {}
        self._runners = runners
        self._on_end = on_end
        self._workers = workers

    def start(self, group: Group, episodes: Sequence[Episode]) -> None:
        if group not in self.tasks:
            self.tasks[group] = asyncio.create_task(self._try_to_score(episodes))
            self.tasks[group].add_done_callback(lambda _: self._on_end())

    def cancel(self, group: Group) -> None:
        """Its episodes can be scored again, even if this try has failed already."""
        if group in self.tasks:
            self.tasks.pop(group).cancel()

    def take_ended(self) -> Iterator[tuple[Group, bool]]:
        """Each group whose scoring has ended, and whether it succeeded."""
        for group in [group for group, task in self.tasks.items() if task.done()]:
            yield group, self.tasks.pop(group).result().take()

    async def score(self, episodes: Sequence[Episode]) -> None:
        """For probes, whose group the scheduler doesn't have."""
        (await self._try_to_score(episodes)).take()

    async def _try_to_score(self, episodes: Sequence[Episode]) -> _Result:
        task_source = self._runners[episodes[0].source].task_source
        try:
            if self._workers:
                await self._workers.add_group_reward(episodes)
            else:
                await add_group_reward(task_source, episodes)
        except EnvFault as fault:
            if task_source.host.logs and fault.traceback:
                label = f"{task_source.settings.key}, group {episodes[0].group}"
                task_source.host.logs.keep_traceback(label, fault.traceback)
            return _Result(episodes, fault)
        return _Result(episodes, None)
