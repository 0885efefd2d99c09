"""Draws the next token of every ready sequence at once."""

from collections.abc import Sequence

import torch

from freewheel.engines.embedded.kv_cache import KVCache
from freewheel.errors import RunError
from freewheel.model.head import log_distribution
from freewheel.model.policy import Policy

BLOCK = 128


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
    """Draws a block of tokens and then one of those, so that no running sum spans the vocabulary."""
    probabilities_RV = logprobs_RV.exp()
    if missing := -probabilities_RV.shape[1] % BLOCK:
        probabilities_RV = torch.nn.functional.pad(probabilities_RV, (0, missing))
    blocks_RBK = probabilities_RV.unflatten(1, (-1, BLOCK))
    chosen_RD = _invert(blocks_RBK.sum(-1), count, generator)
    inside_RDK = blocks_RBK.gather(1, chosen_RD[..., None].expand(-1, -1, BLOCK))
    return chosen_RD * BLOCK + _invert(inside_RDK, 1, generator)[..., 0]


def _invert(weights: torch.Tensor, count: int, generator: torch.Generator) -> torch.Tensor:
    """Inverse transform sampling: one random number a draw, where Gumbel noise needs one for every logit."""
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    shape = (*weights.shape[:-1], count)
    uniform = torch.rand(shape, generator=generator, dtype=torch.float64, device=weights.device)
    drawn = torch.searchsorted(cumulative, uniform * cumulative[..., -1:], right=True)
    return drawn.clamp_(max=weights.shape[-1] - 1)  # only NaN goes past the end
