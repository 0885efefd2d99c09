"""What an engine's work costs, fitted as it goes. `freewheel plan` simulates with it."""

from itertools import combinations

import numpy as np

COSTS = ("decode_seconds", "token_seconds", "prefill_seconds")
"""Of advancing a batch by one token whatever its size, of each sampled token, and of each prompt token."""


class CostModel:
    """Least squares with no cost below zero. It keeps only running sums."""

    def __init__(self) -> None:
        self._rows: list[tuple[float, float, float, float]] = []
        self._products, self._sums = np.zeros((4, 4)), np.zeros(4)

    def add(self, advances: float, sampled: float, prefilled: float, seconds: float) -> None:
        self._rows.append((advances, sampled, prefilled, seconds))

    def costs(self) -> dict[str, float]:
        """It may be called from another thread than `add`."""
        rows, self._rows = self._rows, []
        table = np.array(rows).reshape(-1, 4)
        self._products += table.T @ table
        self._sums += table.sum(0)
        if not self._sums[1]:
            return {}
        gram, target, best = self._products[:3, :3], self._products[:3, 3], np.zeros(3)
        for used in (list(each) for count in (1, 2, 3) for each in combinations(range(3), count)):
            fit = np.zeros(3)
            fit[used] = np.linalg.lstsq(gram[np.ix_(used, used)], target[used])[0]
            if fit.min() >= 0 and fit @ target > best @ target:
                best = fit
        # Scaled so that it accounts for exactly the time that was spent.
        best *= self._sums[3] / (best @ self._sums[:3] or 1)
        return dict(zip(COSTS, best.tolist(), strict=True))
