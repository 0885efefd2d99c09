"""Counts restarts of every kind against their budget."""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable

from freewheel.errors import RunError
from freewheel.runtime.worker import Worker, WorkerDied
from freewheel.store.journal import Journal
from freewheel.workers.manager import describe_workers

BUDGET_STEPS = 10
"""A restart counts against the budget for this many steps, so rare faults never add up to end a long run."""
REPORTED = 5


class Restarts:
    def __init__(self, budget: int, journal: Journal) -> None:
        self._budget, self._journal = budget, journal
        self._steps: dict[str, list[int]] = defaultdict(list)
        self._lost_by_environments: Counter[str] = Counter()

    def spend(self, name: str, cause: Exception) -> None:
        """Raises if `name` may not be started again."""
        step = self._journal.step
        recent = self._steps[name] = [each for each in self._steps[name] if each > step - BUDGET_STEPS]
        if len(recent) >= self._budget:
            raise RunError(
                f"{cause} The {name} has used up its {self._budget} restarts within {BUDGET_STEPS} steps "
                "(health.max_restarts)."
            )
        recent.append(step)
        self._journal.event("restart", f"{cause} The {name} is started again.", worker=name)

    def note_environment(self, source: str, cause: str) -> None:
        """Its pool replaces it. Whether that is worth going on with is for the source's breaker to say."""
        self._lost_by_environments[source] += 1
        count = self._lost_by_environments[source]
        if count <= REPORTED or count.bit_count() == 1:
            self._journal.event(
                "restart", f"{cause} It is replaced, {count} so far.", worker=f"worker of {source}"
            )

    async def restart(self, worker: Worker, replace: Callable[[Worker], Awaitable[Worker]]) -> Worker:
        """The successor of one that has died."""
        if not isinstance(death := worker.death.result(), WorkerDied):
            raise death
        self.spend(worker.name, death)
        worker = await replace(worker)
        self._journal.event("workers", describe_workers([worker]))
        return worker
