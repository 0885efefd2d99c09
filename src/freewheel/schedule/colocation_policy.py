"""When a trainer that has no batch should lend its device to generation."""

SMOOTHING = 0.3


class ColocationPolicy:
    """Lends at once if recent waits were longer than a switch costs. Otherwise it waits for as long as a
    switch costs and lends then, so a wait that turns out long is never spent idle."""

    def __init__(self) -> None:
        self._expected_wait = 0.0
        self._switch_seconds = 0.0

    @property
    def delay(self) -> float:
        return 0.0 if self._expected_wait >= self._switch_seconds else self._switch_seconds

    def note_wait(self, seconds: float) -> None:
        self._expected_wait += SMOOTHING * (seconds - self._expected_wait)

    def note_switch(self, seconds: float) -> None:
        """The time to lend and to return, and to compute again what the lent device had cached."""
        self._switch_seconds += SMOOTHING * (seconds - self._switch_seconds)
