"""Decides whether failing episodes are bad luck, an outage to sit out, or the end of the run."""

from collections.abc import Callable

from freewheel.errors import RunError
from freewheel.records import Episode
from freewheel.store.journal import Journal

REPORTED = 5
OUTAGE_SECONDS = 120.0
MAX_PAUSE_SECONDS = 10.0
# A skip takes no time, so many can come in a row while sound episodes are still running.
SKIP_WEIGHT = 1 / 32


class FailureWatch:
    """An environment that has never worked is given up on at once. One that has gets time to come back."""

    def __init__(self, journal: Journal, batch_size: int, clock: Callable[[], float]) -> None:
        self._journal, self._batch_size, self._clock = journal, batch_size, clock
        self._limit = max(128, 8 * batch_size)
        self._has_worked = False
        self._failures, self._in_a_row = 0, 0.0
        self._outage_began: float | None = None
        self.skipped_tasks: set[tuple[str, str]] = set()

    @property
    def pause(self) -> float:
        """Seconds to wait before starting an episode. It grows with an outage, so tasks aren't burnt."""
        if self._outage_began is None or self._in_a_row < self._batch_size:
            return 0.0
        return min(MAX_PAUSE_SECONDS, 0.1 + self._clock() - self._outage_began)

    def succeeded(self) -> None:
        self._has_worked, self._in_a_row, self._outage_began = True, 0, None

    def failed(self, episode: Episode) -> None:
        self._failures += 1
        # Every failure is in episodes.db. The log gets the first few, then one at each doubling.
        if self._failures <= REPORTED or self._failures.bit_count() == 1:
            message = (
                f"Episode {episode.id} ({_task(episode)}) failed, {self._failures} so far: {episode.error}"
            )
            self._journal.event("episode_failed", message)
        if self._has_worked and self._outage_began is None:
            self._outage_began = self._clock()
        self._count(episode, 1)

    def skipped(self, episode: Episode) -> None:
        if (key := (episode.source, episode.task.id)) not in self.skipped_tasks:
            self.skipped_tasks.add(key)
            if len(self.skipped_tasks) <= REPORTED:
                message = f"Skipped {_task(episode)}: {episode.error} (max_episode_tokens)."
                self._journal.event("task_skipped", message)
        self._count(episode, SKIP_WEIGHT)

    def _count(self, episode: Episode, weight: float) -> None:
        self._in_a_row += weight
        may_recover = self._outage_began is not None and self._clock() - self._outage_began < OUTAGE_SECONDS
        if self._in_a_row >= self._limit and not may_recover:
            raise RunError(
                f"At least {self._limit} episodes in a row gave nothing to train on. "
                f"The last, on {_task(episode)}: {episode.error}"
            )


def _task(episode: Episode) -> str:
    return f"task {episode.task.id} of source {episode.source}"
