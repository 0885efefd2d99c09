"""A simulated event loop: the controller's, or a rollout worker's."""

from collections.abc import Callable

from freewheel.commands.plan.engine import Clock, SimulatedRollout


class SimulatedLoop:
    """An event loop interleaves all the work that is ready, so that work finishes together, in rounds."""

    def __init__(self, clock: Clock, occupy_a_core: Callable[[float], float]) -> None:
        """`occupy_a_core` is given a round's work, and returns how long that takes."""
        self._clock = clock
        self._occupy_a_core = occupy_a_core
        self._round: list[tuple[float, Callable[[SimulatedRollout], None], SimulatedRollout]] = []
        self._round_seconds = 0.0
        self._is_busy = False

    def queue(
        self,
        seconds: float,
        then: Callable[[SimulatedRollout], None],
        rollout: SimulatedRollout,
        delay: float = 0.0,
    ) -> None:
        """Add `seconds` of work. `then` is called `delay` after its round has ended."""
        if not seconds:
            self._clock.at(self._clock.now + delay, then, rollout)
            return
        self._round.append((delay, then, rollout))
        self._round_seconds += seconds
        if not self._is_busy:
            self._is_busy = True
            self._clock.at(self._clock.now, self._start_round)

    def _start_round(self, _: None) -> None:
        self._is_busy = bool(self._round)
        if self._round:
            ends_at = self._clock.now + self._occupy_a_core(self._round_seconds)
            for delay, then, rollout in self._round:
                self._clock.at(ends_at + delay, then, rollout)
            self._round = []
            self._round_seconds = 0.0
            self._clock.at(ends_at, self._start_round)
