"""Finds out whether lending the trainer's devices makes a run faster, by trying steps with and without it."""

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

MIN_STEPS_COMPARED = 4
TRIAL_TIME_SHARE = 0.01
"""Trials of the slower choice may cost this share of a run's time."""
MIN_GAIN = 0.02
"""Lending must be faster by this share. When in doubt, the trainer's device is left alone."""
MIN_ERROR = 0.02
"""A few steps can agree with each other by chance, so no speed counts as more exact than this."""
CLEAR_ERRORS = 3.0
"""A trial ends early once it is behind by this many standard errors."""
LONGEST_PAUSE = 8
"""While lending keeps losing, each pause between trials is a trial longer than the last, up to so many."""
MEMORY = 0.7
"""At each trial, the weight of the earlier ones is multiplied by this, since a workload changes."""


@dataclass(frozen=True)
class StepMeasurement:
    """The time from one weight sync to the next: a wait for a batch, and the step that trains on it."""

    lent: bool
    """Whether the trainer's devices were allowed to generate."""
    seconds: float
    waited: float
    tokens: float
    """Sampled by all engines."""
    steps_left: int


class LendingTrials:
    """Keeps to the faster choice, and now and then tries the other for a few steps.

    Speed is sampled tokens per second. Over a run that is proportional to steps per second, but it shows a
    change at once, whereas steps show it only when the buffer has filled or drained. It includes every cost
    of lending: switching, repeated prefill, and cores that the controller has to share.
    """

    def __init__(self, max_staleness: int) -> None:
        # Episodes that start together end together, so speed rises and falls with this period.
        self._steps_compared = max(MIN_STEPS_COMPARED, max_staleness + 1)
        self._start_up_steps = max(1, max_staleness)  # until then the buffer is still filling
        self._recent: deque[StepMeasurement] = deque(maxlen=self._steps_compared)
        """The latest steps under the faster choice."""
        self._trial: list[StepMeasurement] | None = None
        self._seconds_to_trial = 0.0
        self._losses_in_a_row = 0
        self._speed_at_trial = 0.0
        self._weight = 0.0
        """The inverse variance of `gain`."""
        self.gain = 0.0
        """The logarithm of the speed with lending over the speed without."""
        self.pays = True

    @property
    def lends(self) -> bool:
        return self.pays if self._trial is None else not self.pays

    def note_step(self, step: StepMeasurement) -> None:
        if self._start_up_steps:
            self._start_up_steps -= 1
        elif step.lent != self.lends:
            pass  # it began before the choice changed
        elif self._trial is None:
            self._recent.append(step)
            self._seconds_to_trial -= step.seconds
            if self._is_trial_due():
                self._trial = []
        else:
            self._trial.append(step)
            self._judge(self._trial)

    def _is_trial_due(self) -> bool:
        if len(self._recent) < self._steps_compared:
            return False
        # Generation winds down over a run's last steps, and a trial needs steps after it to be of any use.
        if self._recent[-1].steps_left < 3 * self._steps_compared:
            return False
        waited = sum(step.waited for step in self._recent)
        if not self.pays and waited < 2 * MIN_GAIN * _seconds(self._recent):
            return False  # lending can only shorten waits
        return self._seconds_to_trial <= 0 or self._has_workload_changed()

    def _has_workload_changed(self) -> bool:
        """Whether the speed has moved by more than the last trial found between the two choices."""
        change = abs(math.log(_speed(self._recent) / self._speed_at_trial))
        return change > abs(self.gain) + CLEAR_ERRORS * _error(self._recent)

    def _judge(self, trial: list[StepMeasurement]) -> None:
        lead = math.log(_speed(trial) / _speed(self._recent))
        recent_error = _error(self._recent)
        # A short trial says little about its own spread, so it is assumed to be no steadier than the rest.
        trial_error = max(_error(trial), recent_error * math.sqrt(len(self._recent) / len(trial)))
        error = math.hypot(recent_error, trial_error)
        if len(trial) < self._steps_compared and lead > -CLEAR_ERRORS * error:
            return
        self._add_evidence(-lead if self.pays else lead, error)
        pays = self.gain > MIN_GAIN
        if pays != self.pays:
            self._recent.extend(trial)
        self.pays = pays
        self._speed_at_trial = _speed(self._recent)
        # A difference that may be noise doesn't put the next trial off.
        certain_difference = max(0.0, abs(self.gain) - self._weight**-0.5)
        self._losses_in_a_row = 0 if pays else min(self._losses_in_a_row + 1, LONGEST_PAUSE)
        trials_to_wait = max(certain_difference / TRIAL_TIME_SHARE, self._losses_in_a_row + 1)
        self._seconds_to_trial = trials_to_wait * _seconds(trial)
        self._recent.clear()
        self._trial = None

    def _add_evidence(self, gain: float, error: float) -> None:
        weight = error**-2
        self._weight = MEMORY * self._weight + weight
        self.gain += (gain - self.gain) * weight / self._weight


def _seconds(steps: Collection[StepMeasurement]) -> float:
    return sum(step.seconds for step in steps)


def _tokens(steps: Collection[StepMeasurement]) -> float:
    """At least 1: a run's last steps, and those after a resume, may sample nothing."""
    return max(1.0, sum(step.tokens for step in steps))


def _speed(steps: Collection[StepMeasurement]) -> float:
    return _tokens(steps) / _seconds(steps)


def _error(steps: Collection[StepMeasurement]) -> float:
    """The standard error of `_speed`, as a share of it."""
    speed = _speed(steps)
    squares = sum((step.tokens - speed * step.seconds) ** 2 for step in steps)
    variance = squares * len(steps) / max(1, len(steps) - 1)
    return max(MIN_ERROR, math.sqrt(variance) / _tokens(steps))
