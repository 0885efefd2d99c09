"""Draws the next token of every ready sequence at once."""

from collections.abc import Sequence

import torch

from freewheel.engines.embedded.kv_cache import KVCache
from freewheel.errors import RunError
from freewheel.model.head import log_distribution
from freewheel.model.policy import Policy


def sample(
    policy: Policy, cache: KVCache, asks: Sequence[tuple[int, float]], generator: torch.Generator
) -> tuple[list[int], list[float]]:
    """A token and its log-probability for each (slot, temperature). Equal asks share a row of logits."""
    draws: dict[tuple[int, float], int] = {}
    columns = []
    for ask in asks:
        columns.append(draws.get(ask, 0))
        draws[ask] = columns[-1] + 1
    row_of = {ask: row for row, ask in enumerate(draws)}
    rows_N, columns_N = torch.tensor([[row_of[ask] for ask in asks], columns], device=policy.device)
    temperatures = [temperature for _, temperature in draws]
    divisors_R1 = torch.tensor([[temperature or 1.0] for temperature in temperatures], device=policy.device)
    logprobs_RV = log_distribution(policy, cache.hidden([slot for slot, _ in draws]), divisors_R1)

    most_draws = max(draws.values())
    if not any(temperatures):
        tokens_RD = logprobs_RV.argmax(-1, keepdim=True).expand(-1, most_draws)
    else:
        tokens_RD = _draw(logprobs_RV, most_draws, generator)
        if greedy := [row for row, temperature in enumerate(temperatures) if not temperature]:
            tokens_RD[greedy] = logprobs_RV[greedy].argmax(-1, keepdim=True)
    tokens_N = tokens_RD[rows_N, columns_N].clamp_(max=policy.vocabulary_size - 1)
    logprobs_N = logprobs_RV[rows_N, tokens_N]
    if not logprobs_N.isfinite().all():
        raise RunError(
            "The model's logits are not finite. Its weights have diverged: lower the learning rate."
        )
    return tokens_N.tolist(), logprobs_N.tolist()


def _draw(logprobs_RV: torch.Tensor, count: int, generator: torch.Generator) -> torch.Tensor:
    """Inverse transform sampling: one random number a draw, where Gumbel noise needs one for every logit."""
    cumulative_RV = logprobs_RV.exp().cumsum(-1, dtype=torch.float64)
    shape = (len(logprobs_RV), count)
    uniform_RD = torch.rand(shape, generator=generator, dtype=torch.float64, device=logprobs_RV.device)
    return torch.searchsorted(cumulative_RV, uniform_RD * cumulative_RV[:, -1:], right=True)
