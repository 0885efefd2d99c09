"""Score centering: the policy gradient, less the score that the sampler expects at each position.

Off-policy, that expected score isn't 0, so even a constant advantage would pull the policy towards the
sampler. In tensor names, A is the action tokens, and S the tokens that they were drawn from, end to end.
"""

import torch
from torch import Tensor

from freewheel.algorithms.corrections import corrected_ratio
from freewheel.algorithms.objectives import ObjectiveInputs, bounded_exp
from freewheel.config.sections.algorithm import AlgorithmSettings


def score_centering(tokens: ObjectiveInputs, settings: AlgorithmSettings) -> tuple[Tensor, Tensor]:
    """Under top-p or top-k, the sum over the candidates is the exact expectation.

    Otherwise the last candidate stands for all other tokens. Its term has the published gradient, for which
    the sampler's tail is taken to be the policy's times a constant.
    """
    weights_A, corrected_A = _weights(tokens.log_ratio_A, settings)
    scores_A = weights_A * tokens.logprobs_A
    candidates = tokens.candidates
    if candidates is not None:  # a resume may have turned it on after these were sampled
        weights_S, _ = _weights(candidates.logprobs_S - candidates.sampler_logprobs_S, settings)
        expected_S = candidates.sampler_logprobs_S.exp() * weights_S * candidates.logprobs_S
        scores_A = scores_A.index_add(0, candidates.actions_S, -expected_S)
    return tokens.advantages_A * scores_A, corrected_A


def _weights(log_ratio: Tensor, settings: AlgorithmSettings) -> tuple[Tensor, Tensor]:
    """Each token's weight, and whether the correction changed it."""
    if not settings.weighs_by_correction:
        return torch.ones_like(log_ratio), torch.zeros_like(log_ratio, dtype=torch.bool)
    return corrected_ratio(bounded_exp(log_ratio.detach()), settings)
