"""Log-probabilities of chosen tokens, without ever holding the logits of a whole batch.

Tensor names end in their shape: R rows of hidden states, A actions, V the vocabulary, W the model's width.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from freewheel.model.compiling import compile_function
from freewheel.model.policy import Policy
from freewheel.records import LEAST_TAIL

CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**28}
TAIL = -1
"""In a support, all the tokens that it doesn't list, counted as one."""


@dataclass(frozen=True)
class Supports:
    """The tokens that the sampler chose from: S of them, each with its action's index."""

    tokens_S: Tensor
    actions_S: Tensor


def log_distribution(policy: Policy, hidden_RW: Tensor, temperature: float | Tensor) -> Tensor:
    return tempered_logits(policy, policy.head(hidden_RW), temperature).log_softmax(-1)


def tempered_logits(policy: Policy, raw_RV: Tensor, temperature: float | Tensor) -> Tensor:
    """The one definition of the policy's distribution, for the engine and the trainer alike."""
    return policy.finish_logits(raw_RV) / temperature


def token_logprobs(
    policy: Policy,
    hidden_RW: Tensor,
    rows_A: Tensor,
    tokens_A: Tensor,
    temperature: float,
    supports: Supports | None = None,
    *,
    entropy_grad: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """For each action, its log-probability under row `rows_A`, and the entropy of that whole row.

    With `supports`, the first is renormalised over them, and the third has their own, which are not.
    """
    if supports is None:
        logprobs_A, entropy_R = _chunked_logprobs(
            policy, hidden_RW, rows_A, tokens_A, temperature, entropy_grad
        )
        return logprobs_A, entropy_R[rows_A], None
    rows = torch.cat([rows_A, rows_A[supports.actions_S]])
    tokens = torch.cat([tokens_A, supports.tokens_S.clamp(min=0)])
    selected, entropy_R = _chunked_logprobs(policy, hidden_RW, rows, tokens, temperature, entropy_grad)
    logprobs_A = selected[: len(rows_A)]
    logprobs_S = _with_tails(selected[len(rows_A) :], supports, len(rows_A))
    log_totals_A = support_logsumexp(logprobs_S, supports.actions_S, len(rows_A))
    return logprobs_A - log_totals_A, entropy_R[rows_A], logprobs_S


def _with_tails(logprobs_S: Tensor, supports: Supports, count: int) -> Tensor:
    """Each `TAIL` gets the probability that the other tokens of its support leave."""
    is_tail_S = supports.tokens_S == TAIL
    listed_S = logprobs_S.exp().masked_fill(is_tail_S, 0.0)
    listed_A = logprobs_S.new_zeros(count).index_add(0, supports.actions_S, listed_S)
    tails_A = (1 - listed_A).clamp(min=LEAST_TAIL).log()
    return tails_A[supports.actions_S].where(is_tail_S, logprobs_S)


def _chunked_logprobs(
    policy: Policy,
    hidden_RW: Tensor,
    rows_N: Tensor,
    tokens_N: Tensor,
    temperature: float,
    entropy_grad: bool,
) -> tuple[Tensor, Tensor]:
    """The log-probability of each of N tokens under its row, and each row's entropy, C rows at a time."""
    select = _compiled_select() if policy.is_compiled else _select

    def chunk(hidden_CW: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        return select(policy.head(hidden_CW), policy, indices, temperature, entropy_grad)

    size = max(1, CHUNK_LOGITS[hidden_RW.device.type] // policy.vocabulary_size)
    indices_N = rows_N % size * policy.vocabulary_size + tokens_N
    chunks = hidden_RW.split(size)
    logprobs = []
    entropies = []
    order = []
    for index, hidden_CW in enumerate(chunks):
        members = (rows_N // size == index).nonzero()[:, 0]
        order.append(members)
        # The last chunk's logits are the first that the backward pass needs, so they are kept.
        if index == len(chunks) - 1:
            selected, entropy_C = chunk(hidden_CW, indices_N[members])
        else:
            selected, entropy_C = checkpoint(chunk, hidden_CW, indices_N[members], use_reentrant=False)
        logprobs.append(selected)
        entropies.append(entropy_C)
    logprobs_N = torch.cat(logprobs).index_select(0, torch.cat(order).argsort())
    return logprobs_N, torch.cat(entropies)


def _select(
    raw_CV: Tensor, policy: Policy, indices: Tensor, temperature: float, entropy_grad: bool
) -> tuple[Tensor, Tensor]:
    logprobs_CV = tempered_logits(policy, raw_CV, temperature).log_softmax(-1)
    if entropy_grad:
        entropy_C = -(logprobs_CV.exp() * logprobs_CV).sum(-1)
    else:
        entropy_C = -logprobs_CV.detach().exp().mul_(logprobs_CV.detach()).sum(-1)
    return logprobs_CV.flatten().index_select(0, indices), entropy_C


@cache
def _compiled_select() -> Callable[..., tuple[Tensor, Tensor]]:
    return compile_function(_select)


def support_logsumexp(logprobs_S: Tensor, actions_S: Tensor, count: int) -> Tensor:
    """A logsumexp for each action. It is 0 for one that has no support, and so was drawn from all tokens."""
    zeros_A = logprobs_S.new_zeros(count)
    max_A = zeros_A.scatter_reduce(0, actions_S, logprobs_S.detach(), "amax", include_self=False)
    sum_A = zeros_A.index_add(0, actions_S, (logprobs_S - max_A[actions_S]).exp())
    return max_A + sum_A.masked_fill(sum_A == 0, 1.0).log()
