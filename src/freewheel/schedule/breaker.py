"""A circuit breaker, which tells a source that is down from one that is only flaky."""

from collections import Counter

FAILING_SHARE = 0.8
BLOCK_GROUPS = 8
"""Whole groups fail together when a task is bad, so it takes this many to judge a source."""
MIN_BLOCK_SIZE = 32
REMEMBERED_BLOCKS = 1024


class Breaker:
    """Trips when nearly all of a block of episodes that were started one after another have failed.

    It goes by the order of starting, not of ending, because failures end first and would look like more.
    """

    def __init__(self, group_size: int) -> None:
        self._block_size = max(MIN_BLOCK_SIZE, BLOCK_GROUPS * group_size)
        self._started = 0
        self._failures: Counter[int] = Counter()
        self._successes: Counter[int] = Counter()
        self.has_worked = False
        """Whether some block has had too many successes to trip."""

    def start(self) -> int:
        """Count an episode that is starting, and return the number of its block."""
        block = self._started // self._block_size
        self._started += 1
        return block

    def note_success(self, block: int) -> None:
        if not self.has_worked:
            self._successes[block] += 1
            may_still_fail = self._block_size - self._successes[block]
            self.has_worked = may_still_fail < FAILING_SHARE * self._block_size

    def trips_on_failure(self, block: int) -> bool:
        self._failures[block] += 1
        self._failures.pop(block - REMEMBERED_BLOCKS, None)
        if self._failures[block] < FAILING_SHARE * self._block_size:
            return False
        self._failures.clear()
        return True
