"""Measures of a step's health. They use NumPy, since the controller takes some of them itself."""

import numpy as np
from numpy.typing import ArrayLike


def kl_estimate(logprobs_A: ArrayLike, behavior_logprobs_A: ArrayLike) -> float:
    """The mean of r - 1 - log r, an estimate of KL(sampler, policy) that is never negative."""
    log_ratio_A = np.minimum(np.subtract(logprobs_A, behavior_logprobs_A, dtype=np.float64), 20)
    return float((np.expm1(log_ratio_A) - log_ratio_A).mean())


def mismatch(trainer_A: ArrayLike, engine_A: ArrayLike) -> dict[str, float]:
    """How far the trainer and an engine disagree about the same tokens under the same weights."""
    gap = float(np.abs(np.subtract(trainer_A, engine_A)).max())
    return {"mismatch_kl": kl_estimate(trainer_A, engine_A), "mismatch_max": gap}


def explained_variance(values_A: ArrayLike, targets_A: ArrayLike) -> float:
    """1 for a perfect critic, 0 for a constant one, and 0 where the targets don't vary."""
    variance = float(np.asarray(targets_A).var())
    return 1 - float(np.subtract(targets_A, values_A).var()) / variance if variance > 1e-12 else 0.0
