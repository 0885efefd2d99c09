"""A batch's rewards, and the helpers that compare a training step with a plain reference."""

import math
from collections import Counter

import torch
from pytest import approx

from freewheel.engines.embedded.sampling import SamplingInput, sample
from freewheel.model.head import Supports, token_logprobs

from support.models import (
    CPU,
)


class Fixed:
    """A policy and a cache whose every row has probabilities 0.5, 0.3 and 0.2."""

    device = CPU
    vocabulary_size = 3
    is_compiled = False

    def hidden(self, slots):
        return torch.zeros(len(slots), 1)

    def head(self, hidden):
        return torch.tensor([0.5, 0.3, 0.2]).log().repeat(len(hidden), 1)

    def finish_logits(self, raw):
        return raw


def test_under_top_p_unchanged_weights_give_a_ratio_of_1_and_not_0_8():
    draws = sample(
        Fixed(), Fixed(), [SamplingInput(0, 1.0, 1024, 0.7)] * 4000, torch.Generator().manual_seed(0)
    )
    assert {(draw.token, round(math.exp(draw.logprob), 5), *draw.support) for draw in draws} == {
        (0, 0.625, 0, 1),
        (1, 0.375, 0, 1),
    }
    assert Counter(draw.token for draw in draws)[0] / 4000 == approx(0.625, abs=0.02)
    arguments = (Fixed(), torch.zeros(1, 1), torch.tensor([0]), torch.tensor([draws[0].token]), 1.0)
    supports = Supports(torch.tensor(draws[0].support), torch.tensor([0, 0]))
    ratios = [math.exp(token_logprobs(*arguments, given)[0] - draws[0].logprob) for given in (supports, None)]
    assert ratios == approx([1, 0.8])


def test_each_request_of_a_batch_gets_its_own_cut():
    inputs = [
        SamplingInput(0, 1.0, 1, 1.0),
        SamplingInput(0, 1.0, None, 1.0),
        SamplingInput(0, 1.0, 9, 1.0),
        SamplingInput(0, 1.0, 2, 0.6),
        SamplingInput(0, 0.0, 2, 0.5),
    ]
    draws = sample(Fixed(), Fixed(), inputs, torch.Generator())
    assert [list(draw.support) for draw in draws] == [[0], [], [0, 1, 2], [0], []]
