"""How a teacher's log-probabilities become a gradient.

Tensor names end in their shape: A action tokens, and S the tokens that they were drawn from, end to end.
"""

import torch
from torch import Tensor

from freewheel.records import LEAST_TAIL


def teacher_advantages(logprobs: Tensor, teacher_logprobs: Tensor) -> Tensor:
    """As an advantage of the sampled token, it gives the gradient of the reverse KL in expectation."""
    return teacher_logprobs - logprobs.detach()


def top_k_advantages(logprobs_S: Tensor, teacher_S: Tensor, actions_S: Tensor, count: int) -> Tensor:
    """Each candidate's advantage, weighted by the student's probability of it among the candidates."""
    probabilities_S = logprobs_S.detach().exp()
    weights_S = probabilities_S / _sum_by_action(probabilities_S, actions_S, count)[actions_S]
    return weights_S * teacher_advantages(logprobs_S, teacher_S)


def reverse_top_k(logprobs_S: Tensor, teacher_S: Tensor, actions_S: Tensor, count: int) -> Tensor:
    """What to maximise for each of `count` actions. It takes the expectation that sampling only estimates."""
    ratio_S = (logprobs_S - logprobs_S.detach()).exp()
    advantages_S = top_k_advantages(logprobs_S, teacher_S, actions_S, count)
    return _sum_by_action(ratio_S * advantages_S, actions_S, count)


def forward_top_k(logprobs_S: Tensor, teacher_S: Tensor, actions_S: Tensor, count: int) -> Tensor:
    """Minus KL(teacher, student), with all tokens outside the candidates counted as one.

    Its gradient doesn't fade where the student is sure of a wrong token, as that of the reverse KL does.
    """
    candidates_A = _sum_by_action(teacher_S.exp() * (logprobs_S - teacher_S), actions_S, count)
    tail_A = _tail(logprobs_S, actions_S, count)
    teacher_tail_A = _tail(teacher_S, actions_S, count)
    return candidates_A + teacher_tail_A * (tail_A / teacher_tail_A).log()


def _tail(logprobs_S: Tensor, actions_S: Tensor, count: int) -> Tensor:
    return (1 - _sum_by_action(logprobs_S.exp(), actions_S, count)).clamp(min=LEAST_TAIL)


def _sum_by_action(values_S: Tensor, actions_S: Tensor, count: int) -> Tensor:
    return torch.index_add(values_S.new_zeros(count), 0, actions_S, values_S)
