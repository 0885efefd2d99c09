"""A simulated local teacher: one worker, which scores each group as soon as that is complete."""

from collections.abc import Iterable

from freewheel.commands.plan.engine import Clock, SimulatedRollout, distinct_tokens
from freewheel.config.recipe import Recipe
from freewheel.config.sections.second_models import SecondModelSettings
from freewheel.records import POLICY


def local_teachers(recipe: Recipe) -> list[SecondModelSettings]:
    """The settings of the teachers that get a worker of their own."""
    names = sorted(set(recipe.teachers.values()) - {POLICY})
    teachers = [recipe.models.get(name) or SecondModelSettings(name=name) for name in names]
    return [teacher for teacher in teachers if not teacher.url]


class SimulatedTeacher:
    """It works through its groups in order, so it needs no events: each group's end is known as it comes."""

    def __init__(self, clock: Clock, seconds_per_token: float, preamble: float) -> None:
        self._clock = clock
        self._seconds_per_token = seconds_per_token
        self._preamble = preamble
        self._free_at = 0.0

    def score(self, group: Iterable[SimulatedRollout]) -> float:
        """Queue the group's episodes that it has not been given yet. Returns how much work they are."""
        new = [rollout for rollout in group if rollout.scored_at is None]
        if not new:
            return 0.0
        seconds = (self._preamble + distinct_tokens(new)) * self._seconds_per_token
        self._free_at = max(self._free_at, self._clock.now) + seconds
        for rollout in new:
            rollout.scored_at = self._free_at
        return seconds
