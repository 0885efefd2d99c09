"""What an engine's work costs, fitted as it goes. `freewheel plan` simulates with it."""

from itertools import combinations

import numpy as np
from numpy.typing import NDArray

COSTS = ("decode_seconds", "token_seconds", "prefill_seconds")
"""The cost of one decoding step whatever its batch size, of each sampled token, and of each prompt token."""


class CostModel:
    """Fits `COSTS` to measured times. It keeps only running sums, so a long run takes no more memory."""

    def __init__(self) -> None:
        self._pending: list[tuple[float, float, float, float]] = []
        self._products = np.zeros((4, 4))
        self._sums = np.zeros(4)

    def add(self, decode_steps: float, sampled: float, prefilled: float, seconds: float) -> None:
        self._pending.append((decode_steps, sampled, prefilled, seconds))

    def costs(self) -> dict[str, float]:
        """Empty until a token has been sampled. It may be called from another thread than `add`."""
        rows = self._pending
        self._pending = []
        table = np.array(rows).reshape(-1, 4)
        self._products += table.T @ table
        self._sums += table.sum(0)
        _, sampled, _, seconds = self._sums
        if not sampled:
            return {}
        costs = _nonnegative_least_squares(self._products[:3, :3], self._products[:3, 3])
        # Scaled so that it accounts for exactly the time that was spent.
        predicted_seconds = costs @ self._sums[:3]
        costs *= seconds / (predicted_seconds or 1)
        return dict(zip(COSTS, costs.tolist(), strict=True))


def _nonnegative_least_squares(gram: NDArray[np.float64], target: NDArray[np.float64]) -> NDArray[np.float64]:
    """Solves the normal equations for each subset of the unknowns, of which there are few."""
    size = len(target)
    best = np.zeros(size)
    for count in range(1, size + 1):
        for subset in combinations(range(size), count):
            used = list(subset)
            fit = np.zeros(size)
            fit[used] = np.linalg.lstsq(gram[np.ix_(used, used)], target[used])[0]
            if fit.min() >= 0 and fit @ target > best @ target:
                best = fit
    return best
