"""Samples the next token of every ready sequence at once.

Tensor names end in their shape: N inputs, R distinct inputs, D draws from each, V the vocabulary,
C the rows that are truncated, B blocks, K the tokens of a top-k or of a block.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from freewheel.engines.embedded.kv_cache import KVCache
from freewheel.errors import RunError
from freewheel.model.head import log_distribution
from freewheel.model.policy import Policy

BLOCK = 128


class SamplingInput(NamedTuple):
    """Which cached token to sample after, and how. It is hashable, so that equal ones can share logits."""

    slot: int
    temperature: float
    top_k: int | None
    top_p: float


class SampledToken(NamedTuple):
    """A token, with what the trainer needs to reproduce its probability."""

    token: int
    logprob: float
    support: Sequence[int]
    """What it was drawn from, or empty for every token."""


def sample(
    policy: Policy, cache: KVCache, inputs: Sequence[SamplingInput], generator: torch.Generator
) -> list[SampledToken]:
    """One token for each input. Equal inputs share a row of logits, and get independent draws from it."""
    draw_counts: dict[SamplingInput, int] = {}
    columns = []
    for item in inputs:
        column = draw_counts.get(item, 0)
        columns.append(column)
        draw_counts[item] = column + 1
    distinct = list(draw_counts)
    row_of = {item: row for row, item in enumerate(distinct)}
    rows = [row_of[item] for item in inputs]
    # A blocking copy would wait for the forward pass, and only then could the rest be launched.
    rows_N, columns_N = torch.tensor([rows, columns]).to(policy.device, non_blocking=True)
    temperatures = [item.temperature for item in distinct]
    divisors_R1 = torch.tensor([temperature or 1.0 for temperature in temperatures])[:, None]
    divisors_R1 = divisors_R1.to(policy.device, non_blocking=True)
    hidden = cache.hidden([item.slot for item in distinct])
    logprobs_RV = log_distribution(policy, hidden, divisors_R1)
    support_of_row = _truncate(logprobs_RV, distinct)

    most_draws = max(draw_counts.values())
    if not any(temperatures):
        tokens_RD = logprobs_RV.argmax(-1, keepdim=True).expand(-1, most_draws)
    else:
        tokens_RD = _draw(logprobs_RV, most_draws, generator)
        greedy_rows = [row for row, temperature in enumerate(temperatures) if not temperature]
        if greedy_rows:
            tokens_RD[greedy_rows] = logprobs_RV[greedy_rows].argmax(-1, keepdim=True)
    tokens_N = tokens_RD[rows_N, columns_N].clamp_(max=policy.vocabulary_size - 1)
    logprobs = logprobs_RV[rows_N, tokens_N].tolist()
    if not math.isfinite(sum(logprobs)):
        raise RunError(
            "The model's logits are not finite. Its weights have diverged: lower the learning rate."
        )
    supports = [support_of_row.get(row, ()) for row in rows]
    return list(map(SampledToken, tokens_N.tolist(), logprobs, supports))


def _truncate(logprobs_RV: Tensor, inputs: Sequence[SamplingInput]) -> dict[int, list[int]]:
    """Top-k, and then top-p of what is left, in place. Returns the support of each row that is truncated."""
    rows = [row for row, item in enumerate(inputs) if item.top_k and item.temperature]
    if not rows:
        return {}
    vocabulary_size = logprobs_RV.shape[1]
    top_ks = [min(inputs[row].top_k or 0, vocabulary_size) for row in rows]
    top_ps = [inputs[row].top_p for row in rows]
    top_k_C1, top_p_C1 = logprobs_RV.new_tensor([top_ks, top_ps])[..., None]
    top_CK, tokens_CK = logprobs_RV[rows].topk(max(top_ks))
    ranks_K = torch.arange(max(top_ks), device=top_CK.device)
    is_past_top_k_CK = ranks_K >= top_k_C1
    probabilities_CK = top_CK.masked_fill(is_past_top_k_CK, -torch.inf).softmax(-1)
    mass_before_CK = probabilities_CK.cumsum(-1) - probabilities_CK
    is_past_top_p_CK = (mass_before_CK >= top_p_C1) & (top_p_C1 < 1)
    is_cut_CK = is_past_top_k_CK | is_past_top_p_CK
    kept_CK = top_CK.masked_fill(is_cut_CK, -torch.inf).log_softmax(-1)
    truncated_CV = kept_CK.new_full((len(rows), vocabulary_size), -torch.inf)
    logprobs_RV[rows] = truncated_CV.scatter_(1, tokens_CK, kept_CK)
    sizes = (~is_cut_CK).sum(-1).tolist()
    tokens = tokens_CK[:, : max(sizes)].cpu().numpy()
    return {row: tokens[index, : sizes[index]].tolist() for index, row in enumerate(rows)}


def _draw(logprobs_RV: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Draws a block of tokens and then one of those, so that no running sum spans the vocabulary."""
    probabilities_RV = logprobs_RV.exp()
    padding = -probabilities_RV.shape[1] % BLOCK
    if padding:
        probabilities_RV = torch.nn.functional.pad(probabilities_RV, (0, padding))
    blocks_RBK = probabilities_RV.unflatten(1, (-1, BLOCK))
    chosen_RD = _draw_indices(blocks_RBK.sum(-1), count, generator)
    inside_RDK = blocks_RBK.gather(1, chosen_RD[..., None].expand(-1, -1, BLOCK))
    return chosen_RD * BLOCK + _draw_indices(inside_RDK, 1, generator)[..., 0]


def _draw_indices(weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Inverse transform sampling: one random number a draw, where Gumbel noise needs one for every logit."""
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    shape = (*weights.shape[:-1], count)
    uniform = torch.rand(shape, generator=generator, dtype=torch.float64, device=weights.device)
    drawn = torch.searchsorted(cumulative, uniform * cumulative[..., -1:], right=True)
    return drawn.clamp_(max=weights.shape[-1] - 1)  # only NaN goes past the end
