"""When a trainer that has no batch should generate on its own device."""

SMOOTHING = 0.3


class ColocationPolicy:
    """Switches to generation at once if recent waits for a batch were longer than a switch costs.

    Otherwise it first waits for as long as a switch costs, so a wait that turns out long is never spent idle.
    """

    def __init__(self) -> None:
        self._expected_wait = 0.0
        self._switch_seconds = 0.0

    @property
    def delay(self) -> float:
        return 0.0 if self._expected_wait >= self._switch_seconds else self._switch_seconds

    def note_wait(self, seconds: float) -> None:
        self._expected_wait += SMOOTHING * (seconds - self._expected_wait)

    def note_switch(self, seconds: float) -> None:
        """The time to switch there and back, and for other engines to recompute what the device cached."""
        self._switch_seconds += SMOOTHING * (seconds - self._switch_seconds)
