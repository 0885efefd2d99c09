"""Samples the next token of every ready sequence at once.

Tensor names end in their shape: R distinct inputs, D draws from each, V the vocabulary, B blocks,
K the tokens of a top-k or of a block.
"""

import math
import random
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from freewheel.engines.embedded.kv_cache import KVCache
from freewheel.errors import RunError
from freewheel.model.head import TAIL, tempered_logits
from freewheel.model.policy import Policy
from freewheel.records import LEAST_TAIL

BLOCK = 128


class SamplingInput(NamedTuple):
    """Which cached token to sample after, and how. It is hashable, so that equal ones can share logits."""

    slot: int
    temperature: float
    top_k: int | None
    top_p: float
    seed: str | None = None
    """Fixes its random numbers, in place of the generator."""
    wants_support_logprobs: bool = False
    candidates: int = 0

    @property
    def is_truncated(self) -> bool:
        return bool(self.top_k and self.temperature)


class SampledToken(NamedTuple):
    """A token, with what the trainer needs to reproduce its probability."""

    token: int
    logprob: float
    support: Sequence[int]
    """What it was drawn from. If that is every token, it is empty, or the candidates and then `TAIL`."""
    support_logprobs: Sequence[float]
    """Empty unless its input wants them."""


class _Draws(NamedTuple):
    """The tokens drawn from each distinct input, and the support of each if it is recorded."""

    tokens_RD: Tensor
    logprobs_RD: Tensor
    supports: Sequence[Sequence[int]]
    support_logprobs: Sequence[Sequence[float]]


def sample(
    policy: Policy, cache: KVCache, inputs: Sequence[SamplingInput], generator: torch.Generator
) -> list[SampledToken]:
    """One token for each input. Equal inputs share a row of logits, and draw independently unless seeded."""
    draw_counts = Counter(inputs)
    most_draws = max(draw_counts.values())
    whole = [item for item in draw_counts if not item.is_truncated]
    truncated = [item for item in draw_counts if item.is_truncated]
    raw_RV = policy.head(cache.hidden([item.slot for item in whole + truncated]))
    parts = []
    if whole:
        parts.append(_draw_from_all(policy, raw_RV[: len(whole)], whole, most_draws, generator))
    if truncated:
        parts.append(_draw_from_top(policy, raw_RV[len(whole) :], truncated, most_draws, generator))
    rows: list[tuple[list[int], list[float], Sequence[int], Sequence[float]]] = []
    for part in parts:
        rows += zip(
            part.tokens_RD.tolist(),
            part.logprobs_RD.tolist(),
            part.supports,
            part.support_logprobs,
            strict=True,
        )
    row_of = dict(zip(whole + truncated, rows, strict=True))
    samples = []
    for item in inputs:
        tokens, logprobs, support, support_logprobs = row_of[item]
        samples.append(SampledToken(tokens.pop(), logprobs.pop(), support, support_logprobs))
    if not math.isfinite(sum(drawn.logprob for drawn in samples)):
        raise RunError(
            "The model's logits are not finite. Its weights have diverged: lower the learning rate."
        )
    return samples


def _draw_from_all(
    policy: Policy, raw_RV: Tensor, inputs: Sequence[SamplingInput], count: int, generator: torch.Generator
) -> _Draws:
    logits_RV = tempered_logits(policy, raw_RV, _divisors(inputs, raw_RV.device))
    probabilities_RV = logits_RV.softmax(-1)
    greedy_rows = [row for row, item in enumerate(inputs) if not item.temperature]
    if len(greedy_rows) == len(inputs):
        tokens_RD = logits_RV.argmax(-1, keepdim=True).expand(-1, count)
    else:
        tokens_RD = _draw(probabilities_RV, inputs, count, generator).clamp_(max=policy.vocabulary_size - 1)
        if greedy_rows:
            tokens_RD[greedy_rows] = logits_RV[greedy_rows].argmax(-1, keepdim=True)
    supports, support_logprobs = _list_candidates(probabilities_RV, inputs)
    return _Draws(tokens_RD, probabilities_RV.gather(1, tokens_RD).log(), supports, support_logprobs)


def _list_candidates(
    probabilities_RV: Tensor, inputs: Sequence[SamplingInput]
) -> tuple[Sequence[Sequence[int]], Sequence[Sequence[float]]]:
    """For each input that asks, its likeliest tokens and then `TAIL`, with their log-probabilities."""
    supports: list[Sequence[int]] = [()] * len(inputs)
    support_logprobs: list[Sequence[float]] = [()] * len(inputs)
    for size in {item.candidates for item in inputs} - {0}:
        rows = [row for row, item in enumerate(inputs) if item.candidates == size]
        listed_RK, tokens_RK = probabilities_RV[rows].topk(min(size, probabilities_RV.shape[1]))
        tails_R1 = (1 - listed_RK.sum(-1, keepdim=True)).clamp(min=LEAST_TAIL)
        logprobs_RK = torch.cat([listed_RK, tails_R1], -1).log()
        for row, tokens, logprobs in zip(rows, tokens_RK.tolist(), logprobs_RK.tolist(), strict=True):
            supports[row] = [*tokens, TAIL]
            if inputs[row].wants_support_logprobs:
                support_logprobs[row] = logprobs
    return supports, support_logprobs


def _draw_from_top(
    policy: Policy, raw_RV: Tensor, inputs: Sequence[SamplingInput], count: int, generator: torch.Generator
) -> _Draws:
    """Top-k, and then top-p of what is left. Only the top-k reads the whole vocabulary."""
    top_ks = [min(item.top_k or 0, policy.vocabulary_size) for item in inputs]
    top_ps = [item.top_p for item in inputs]
    top_k_R1, top_p_R1 = torch.tensor([top_ks, top_ps])[..., None].to(raw_RV.device, non_blocking=True)
    raw_RK, tokens_RK = raw_RV.topk(max(top_ks))
    logits_RK = tempered_logits(policy, raw_RK, _divisors(inputs, raw_RV.device))
    is_past_top_k_RK = torch.arange(max(top_ks), device=raw_RV.device) >= top_k_R1
    probabilities_RK = logits_RK.masked_fill(is_past_top_k_RK, -torch.inf).softmax(-1)
    mass_before_RK = probabilities_RK.cumsum(-1) - probabilities_RK
    is_past_top_p_RK = (mass_before_RK >= top_p_R1) & (top_p_R1 < 1)
    is_cut_RK = is_past_top_k_RK | is_past_top_p_RK
    logprobs_RK = logits_RK.masked_fill(is_cut_RK, -torch.inf).log_softmax(-1)
    ranks_RD = _draw_indices(logprobs_RK.exp(), _uniform(inputs, count, generator, "rank"))
    sizes = (~is_cut_RK).sum(-1).tolist()
    candidates = tokens_RK[:, : max(sizes)].cpu().numpy()
    supports = [tokens[:size].tolist() for tokens, size in zip(candidates, sizes, strict=True)]
    support_logprobs: Sequence[Sequence[float]] = [()] * len(inputs)
    if any(item.wants_support_logprobs for item in inputs):
        support_logprobs = [
            logprobs[:size] if item.wants_support_logprobs else ()
            for item, logprobs, size in zip(inputs, logprobs_RK[:, : max(sizes)].tolist(), sizes, strict=True)
        ]
    return _Draws(tokens_RK.gather(1, ranks_RD), logprobs_RK.gather(1, ranks_RD), supports, support_logprobs)


def _divisors(inputs: Sequence[SamplingInput], device: torch.device) -> Tensor:
    divisors_R1 = torch.tensor([item.temperature or 1.0 for item in inputs])[:, None]
    # A blocking copy would wait for the forward pass, and only then could the rest be launched.
    return divisors_R1.to(device, non_blocking=True)


def _draw(
    probabilities_RV: Tensor, inputs: Sequence[SamplingInput], count: int, generator: torch.Generator
) -> Tensor:
    """Draws a block of tokens and then one of those, so that no running sum spans the vocabulary."""
    padding = -probabilities_RV.shape[1] % BLOCK
    if padding:
        probabilities_RV = torch.nn.functional.pad(probabilities_RV, (0, padding))
    blocks_RBK = probabilities_RV.unflatten(1, (-1, BLOCK))
    chosen_RD = _draw_indices(blocks_RBK.sum(-1), _uniform(inputs, count, generator, "block"))
    inside_RDK = blocks_RBK.gather(1, chosen_RD[..., None].expand(-1, -1, BLOCK))
    uniform_RD1 = _uniform(inputs, count, generator, "token")[..., None]
    return chosen_RD * BLOCK + _draw_indices(inside_RDK, uniform_RD1)[..., 0]


def _uniform(inputs: Sequence[SamplingInput], count: int, generator: torch.Generator, purpose: str) -> Tensor:
    """`purpose` keeps apart the numbers that one seed gives."""
    shape = (len(inputs), count)
    uniform_RD = torch.rand(shape, generator=generator, dtype=torch.float64, device=generator.device)
    for row, item in enumerate(inputs):
        if item.seed is not None:
            uniform_RD[row] = random.Random(f"{item.seed} {purpose}").random()
    return uniform_RD


def _draw_indices(weights: Tensor, uniform: Tensor) -> Tensor:
    """Inverse transform sampling: one random number a draw, where Gumbel noise needs one for every logit."""
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    drawn = torch.searchsorted(cumulative, uniform * cumulative[..., -1:], right=True)
    return drawn.clamp_(max=weights.shape[-1] - 1)  # only NaN goes past the end
