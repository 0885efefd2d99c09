"""Log-probabilities of chosen tokens, without ever holding the logits of a whole batch."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from freewheel.model.policy import Policy

CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**28}


def log_distribution(policy: Policy, hidden_RW: Tensor, temperature: float | Tensor) -> Tensor:
    """The one definition of the policy's distribution, for the engine and the trainer alike."""
    return (policy.logits(hidden_RW) / temperature).log_softmax(-1)


def token_logprobs(
    policy: Policy, hidden_RW: Tensor, rows_A: Tensor, tokens_A: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """For each action, its log-probability under row `rows_A`, and that row's entropy (no gradient)."""

    def chunk(hidden_CW: Tensor, picks: Tensor) -> tuple[Tensor, Tensor]:
        logprobs_CV = log_distribution(policy, hidden_CW, temperature)
        with torch.no_grad():
            entropy_C = -logprobs_CV.exp().mul_(logprobs_CV).sum(-1)
        return logprobs_CV.flatten().index_select(0, picks), entropy_C

    size = max(1, CHUNK_LOGITS[hidden_RW.device.type] // policy.vocabulary_size)
    flat_A = rows_A % size * policy.vocabulary_size + tokens_A
    pieces = hidden_RW.split(size)
    logprobs, entropies, order = [], [], []
    for index, hidden_CW in enumerate(pieces):
        order.append((rows_A // size == index).nonzero()[:, 0])
        # The last chunk's logits are the first that the backward pass needs, so they are kept.
        if index == len(pieces) - 1:
            picked, entropy_C = chunk(hidden_CW, flat_A[order[-1]])
        else:
            picked, entropy_C = checkpoint(chunk, hidden_CW, flat_A[order[-1]], use_reentrant=False)
        logprobs.append(picked)
        entropies.append(entropy_C)
    return torch.cat(logprobs).index_select(0, torch.cat(order).argsort()), torch.cat(entropies)[rows_A]
