import math

import pytest
import torch
from pytest import approx

from freewheel.algorithms.objectives import (
    ObjectiveInputs,
    cispo,
    clipped,
    clipped_value_loss,
    dppo,
    gspo,
    reference_kl,
    sapo,
    unclipped,
)
from freewheel.algorithms.sequences import Sequences
from freewheel.config.sections.algorithm import AlgorithmSettings


def logs(*ratios):
    return torch.tensor(ratios).log()


def gain_and_gradient(objective, ratios, advantages, counts, **settings):
    logprobs = (logs(*ratios) - 1).requires_grad_()
    tokens = ObjectiveInputs(
        logprobs, -torch.ones(len(ratios)), torch.tensor(advantages), Sequences.of(counts)
    )
    gain, cut = objective(tokens, AlgorithmSettings(**settings))
    gain.sum().backward()
    return gain.tolist(), logprobs.grad.tolist(), cut.tolist()


def test_the_clipped_objective_stops_only_gains():
    logprobs = torch.tensor([1.5, 0.5, 1.5, 0.5, 1.1]).log().requires_grad_()
    tokens = ObjectiveInputs(logprobs, torch.zeros(5), torch.tensor([1.0, 1, -1, -1, 2]), Sequences.of([5]))
    gain, cut = clipped(tokens, AlgorithmSettings())
    gain.sum().backward()
    assert gain.tolist() == approx([1.2, 0.5, -1.5, -0.8, 2.2])
    assert cut.tolist() == [True, False, False, True, False]
    assert logprobs.grad.tolist() == approx([0, 0.5, -1.5, 0, 2.2])


def test_the_value_loss_is_clipped_around_the_old_value():
    loss = clipped_value_loss(torch.tensor([0.9, 0.1, -0.5]), torch.zeros(3), torch.ones(3), clip=0.2)
    assert loss.tolist() == approx([0.64, 0.81, 2.25])


def test_gspo_clips_whole_sequences_by_their_geometric_mean():
    gain, gradient, cut = gain_and_gradient(
        gspo, [2, 0.5, 4, 1, 0.25], [1.0, 1, 1, 1, 2], [2, 2, 1], name="gspo"
    )
    assert gain == approx([1, 1, 1.0004, 1.0004, 0.5])
    assert gradient == approx([1, 1, 0, 0, 0.5]) and cut == [False, False, True, True, False]


def test_cispo_caps_the_weight_and_keeps_every_gradient():
    gain, gradient, cut = gain_and_gradient(cispo, [8, 0.1], [1.0, -2], [2], name="cispo")
    assert gain == approx([5 * (math.log(8) - 1), -0.2 * (math.log(0.1) - 1)])
    assert gradient == approx([5, -0.2]) and cut == [True, False]
    assert gain_and_gradient(unclipped, [8, 0.1], [1.0, -2], [2], name="m2po")[1] == approx([8, -0.2])


def test_the_kl_to_the_reference_by_hand():
    assert reference_kl(logs(0.2, 0.3), logs(0.4, 0.3)).tolist() == approx([1 - math.log(2), 0])


@pytest.mark.parametrize("divergence", ["tv", "kl"])
def test_dppo_lets_a_rare_token_grow_and_stops_a_likely_one_from_falling(divergence):
    logprobs = logs(0.05, 0.8, 0.8, 1.0, 0.9).requires_grad_()
    sampled = logs(0.01, 0.99, 0.99, 0.5, 1.0)
    tokens = ObjectiveInputs(logprobs, sampled, torch.tensor([1.0, -1, 1, 1, 1]), Sequences.of([5]))
    gain, cut = dppo(tokens, AlgorithmSettings(name="dppo", dppo_divergence=divergence))
    gain.sum().backward()
    assert cut.tolist() == [False, True, False, True, False]
    assert logprobs.grad.tolist() == approx([5, 0, 0.8 / 0.99, 0, 0.9])


@pytest.mark.parametrize(("divergence", "distance"), [("tv", 0.19), ("kl", 0.181)])
def test_dppos_divergences_by_hand(divergence, distance):
    tokens = ObjectiveInputs(logs(0.8), logs(0.99), -torch.ones(1), Sequences.of([1]))
    for limit in (distance - 0.001, distance + 0.001):
        _, cut = dppo(tokens, AlgorithmSettings(name="dppo", dppo_divergence=divergence, dppo_limit=limit))
        assert cut.item() == (limit < distance)


def test_sapo_by_hand():
    gain, gradient, _ = gain_and_gradient(sapo, [1.5, 1, 1], [1.0, 1, -1], [3], name="sapo")
    assert gain == approx([2.490, 2, -2 / 1.05], abs=1e-3)
    assert gradient == approx([0.940 * 1.5, 1, -1], abs=1e-3)
