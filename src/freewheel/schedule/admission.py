"""How many groups to have under way, and from which source the next one comes."""

from collections import deque
from collections.abc import Mapping

NEGLIGIBLE_WAIT_SHARE = 0.05
"""A wait below this share of a step's time is noise."""
WASTEFUL_STALE_SHARE = 0.25
"""Above this share of a batch going stale in one step, running ahead wastes more than it gains."""


class ConcurrencyLimit:
    """The number of groups to keep running or waiting: the fewest with which the trainer doesn't wait."""

    def __init__(self, batch_groups: int, ceiling: int, groups: int | None = None) -> None:
        self._batch_groups = batch_groups
        self._ceiling = ceiling
        self.groups = self._clamp(groups or 2 * batch_groups)

    def adapt(self, *, waited: float, step_seconds: float, spare_groups: int, stale_share: float) -> None:
        """Called as each batch is taken. `spare_groups` are complete and were left behind."""
        half_batch = max(1, self._batch_groups // 2)
        if stale_share > WASTEFUL_STALE_SHARE:
            self.groups -= half_batch
        elif waited > NEGLIGIBLE_WAIT_SHARE * step_seconds:
            # The trainer could have stepped this often while it waited.
            missed_steps = int(waited / step_seconds) if step_seconds else 0
            self.groups += max(half_batch, missed_steps * self._batch_groups)
        elif spare_groups >= half_batch:
            self.groups -= 1
        self.groups = self._clamp(self.groups)

    def _clamp(self, groups: int) -> int:
        return min(max(groups, self._batch_groups), self._ceiling)


class SourceMix:
    """Picks sources by weight. A replacement keeps its source, so failures don't shift the mix."""

    def __init__(self, weights: Mapping[str, float], rounds: Mapping[str, float]) -> None:
        self._weights = weights
        self._picks = {name: round(rounds.get(name, 0.0) * weight) for name, weight in weights.items()}
        self._replacements: deque[str] = deque()
        self.paused: set[str] = set()

    @property
    def rounds(self) -> dict[str, float]:
        """How often each source was picked, over its weight, so that it holds under other weights too."""
        return {
            name: (self._picks[name] - self._replacements.count(name)) / weight
            for name, weight in self._weights.items()
        }

    def next(self) -> str | None:
        """None if every source is paused."""
        while self._replacements:
            source = self._replacements.popleft()
            if source not in self.paused:
                return source
        # A paused source's turns are counted and skipped, or it would get them all at once when it resumes.
        while len(self.paused) < len(self._weights):
            source = min(self._weights, key=lambda name: (self._picks[name] + 0.5) / self._weights[name])
            self._picks[source] += 1
            if source not in self.paused:
                return source
        return None

    def replace(self, source: str) -> None:
        self._replacements.append(source)
