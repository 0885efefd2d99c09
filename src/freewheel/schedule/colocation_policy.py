"""Whether and when a trainer that has no batch should generate on its own device."""

from freewheel.config.sections.schedule import ScheduleSettings
from freewheel.schedule.lending_trials import LendingTrials

SMOOTHING = 0.3


class ColocationPolicy:
    """Decides for a real run and for `freewheel plan` alike. It has no clock, and is told what things took.

    In `hybrid` mode `LendingTrials` says whether to lend at all. A trainer that lends switches to generation
    at once if recent waits for a batch were longer than a switch costs. Otherwise it first waits for as long
    as a switch costs, so a wait that turns out long is never spent idle.
    """

    def __init__(self, settings: ScheduleSettings, *, has_engines: bool) -> None:
        self._must_lend = settings.mode == "sync" or not has_engines
        has_choice = settings.mode == "hybrid" and has_engines
        self.trials = LendingTrials(settings.max_staleness) if has_choice else None
        self._has_engines = has_engines
        self._expected_wait = 0.0
        self._switch_seconds = 0.0

    @property
    def lends(self) -> bool:
        return self.trials.lends if self.trials else self._must_lend

    @property
    def delay(self) -> float:
        if not self._has_engines or self._expected_wait >= self._switch_seconds:
            return 0.0
        return self._switch_seconds

    def note_wait(self, seconds: float) -> None:
        self._expected_wait += SMOOTHING * (seconds - self._expected_wait)

    def note_switch(self, seconds: float) -> None:
        """The time to switch there and back, and for other engines to recompute what the device cached."""
        smoothing = SMOOTHING if self._switch_seconds else 1.0
        self._switch_seconds += smoothing * (seconds - self._switch_seconds)
