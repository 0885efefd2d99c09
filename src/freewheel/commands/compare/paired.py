"""The 95% interval of a mean difference between paired tasks."""

import math
from collections.abc import Sequence

from freewheel.monitoring.eval_scores import Z_95


def paired_interval(differences: Sequence[float], reward_range: float) -> tuple[float, float]:
    """Agresti and Min's interval for paired proportions, carried over to any reward.

    It is the normal interval after adding two made-up tasks: half a win, half a loss and one tie. Without
    them it would be too narrow when few tasks differ, and have no width when none does. The win and the loss
    are as large as the largest difference, or as `reward_range` if there is none.
    """
    size = max(map(abs, differences)) or reward_range
    count = len(differences) + 2
    centre = math.fsum(differences) / count
    mean_square = (math.fsum(difference**2 for difference in differences) + size**2) / count
    reach = Z_95 * math.sqrt((mean_square - centre**2) / count)
    return max(centre - reach, -reward_range), min(centre + reach, reward_range)
