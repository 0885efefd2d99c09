"""Decides whether failing episodes are bad luck, an outage to sit out, or the end of the run."""

import asyncio
import math
from collections.abc import Awaitable, Callable

from freewheel.errors import RunError
from freewheel.records import Episode
from freewheel.store.journal import Journal

REPORTED = 5
MAX_SKIPS_IN_A_ROW = 4096
FIRST_WAIT_SECONDS, MAX_WAIT_SECONDS = 0.5, 30.0
PROBES = 4
UNPROVEN_PATIENCE = 10.0
"""Seconds, for an environment that has hardly worked, or not since it was edited. It is likely broken."""


class FailureMonitor:
    def __init__(self, journal: Journal, sources: int, patience: float) -> None:
        self._journal, self._sources, self._patience = journal, sources, patience
        self._has_scored = journal.step > 0
        self.is_proven = False
        """Whether some source, as it now is, has worked for a good share of its episodes."""
        self._failures = self._penalties = self._skips_in_a_row = 0
        self._paused_since: dict[str, float] = {}
        self.skipped_tasks: set[tuple[str, str]] = set()

    def succeeded(self) -> None:
        self._has_scored = True
        self._skips_in_a_row = 0

    def failed(self, episode: Episode) -> None:
        self._failures += 1
        if _is_reported(self._failures):
            message = (
                f"Episode {episode.id} ({_task(episode)}) failed, {self._failures} so far: {episode.error}"
            )
            self._journal.event("episode_failed", message)

    def penalized(self, episode: Episode) -> None:
        self._penalties += 1
        if _is_reported(self._penalties):
            self._journal.event(
                "episode_penalized",
                f"Episode {episode.id} ({_task(episode)}) exceeded a limit and is trained on with the lowest "
                f"reward, {episode.reward:g}, {self._penalties} so far: {episode.error}",
            )

    def skipped(self, episode: Episode) -> None:
        if (key := (episode.source, episode.task.id)) not in self.skipped_tasks:
            self.skipped_tasks.add(key)
            if len(self.skipped_tasks) <= REPORTED:
                message = f"Skipped {_task(episode)}: {episode.error} (max_episode_tokens)."
                self._journal.event("task_skipped", message)
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise RunError(
                f"{MAX_SKIPS_IN_A_ROW} episodes in a row were skipped. The last, on {_task(episode)}: "
                f"{episode.error}. Raise max_episode_tokens."
            )

    async def sit_out(self, last: Episode, probe: Callable[[], Awaitable[Episode]]) -> None:
        """Return when a paused source works again. If none has for `patience` seconds, end the run."""
        source, clock, wait = last.source, asyncio.get_running_loop().time, FIRST_WAIT_SECONDS
        self._paused_since[source] = clock()
        left = self._time_left(clock())
        limit = f", for up to {left:.0f} s" if 0 < left < math.inf else ""
        plan = f" The run waits for it to work again{limit}." if left > 0 else ""
        self._journal.event(
            "source_paused",
            f"Nearly every episode of {source} fails, so it is paused.{plan} The last: {last.error}",
        )
        while (left := self._time_left(clock())) > 0:
            await asyncio.sleep(min(wait, left))
            failures = [
                each for each in await asyncio.gather(*(probe() for _ in range(PROBES))) if each.error
            ]
            # An agent may raise at its limits in most episodes while its service is up.
            if len(failures) < PROBES and sum(each.has_failed for each in failures) <= PROBES // 4:
                seconds = clock() - self._paused_since.pop(source)
                self._journal.event("source_resumed", f"{source} works again, after {seconds:.0f} s.")
                return
            last, wait = failures[-1], min(2 * wait, MAX_WAIT_SECONDS)
        advice = " To sit out longer outages, raise tools.patience." if self.is_proven else ""
        raise RunError(f"Nearly every episode fails. The last, on {_task(last)}: {last.error}.{advice}")

    def _time_left(self, now: float) -> float:
        if len(self._paused_since) < self._sources:
            return math.inf
        if not self._has_scored:
            return 0.0
        patience = self._patience if self.is_proven else min(self._patience, UNPROVEN_PATIENCE)
        return max(self._paused_since.values()) + patience - now


def _is_reported(count: int) -> bool:
    """Every episode is in episodes.db. The log gets the first few, then one at each doubling."""
    return count <= REPORTED or count.bit_count() == 1


def _task(episode: Episode) -> str:
    return f"task {episode.task.id} of source {episode.source}"
