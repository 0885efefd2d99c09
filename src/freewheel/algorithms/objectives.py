"""What is optimised for each action token."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from freewheel.recipe.algorithm import AlgorithmSettings

Objective: TypeAlias = Callable[[Tensor, Tensor, Tensor, AlgorithmSettings], tuple[Tensor, Tensor]]
"""From the policy's and the sampler's log-probabilities and the advantages, to the quantity to maximise
and which tokens the trust region cut off."""


def clipped(
    logprobs_A: Tensor, sampler_A: Tensor, advantages_A: Tensor, settings: AlgorithmSettings
) -> tuple[Tensor, Tensor]:
    """PPO's surrogate: no gain from moving the probability ratio outside [1 - low, 1 + high]."""
    # The bound only keeps exp() finite; a ratio of e^20 is far outside any trust region.
    ratio_A = (logprobs_A - sampler_A).clamp(max=20).exp()
    free_A = ratio_A * advantages_A
    bounded_A = ratio_A.clamp(1 - settings.clip_low, 1 + settings.clip_high) * advantages_A
    return torch.minimum(free_A, bounded_A), bounded_A < free_A


OBJECTIVES: dict[str, Objective] = {"clipped": clipped}


def clipped_value_loss(values_A: Tensor, old_values_A: Tensor, targets_A: Tensor, clip: float) -> Tensor:
    """The squared error, with no gain from moving a value more than `clip` from where it was."""
    bounded_A = old_values_A + (values_A - old_values_A).clamp(-clip, clip)
    return torch.maximum((values_A - targets_A).square(), (bounded_A - targets_A).square())
