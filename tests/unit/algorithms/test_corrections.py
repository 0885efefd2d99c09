import pytest
import torch
from pytest import approx

from freewheel.algorithms.corrections import importance_weights, second_moment_mask, sequence_mask
from freewheel.algorithms.sequences import Sequences
from freewheel.config.sections.algorithm import AlgorithmSettings


@pytest.mark.parametrize(
    ("correction", "level", "weights"),
    [
        ("none", "token", [4, 0.25, 1.5, 1.5]),
        ("truncate", "token", [2, 0.25, 1.5, 1.5]),
        ("truncate", "sequence", [1, 1, 2, 2]),
        ("mask", "token", [0, 0, 1.5, 1.5]),
        ("mask", "sequence", [1, 1, 0, 0]),
        ("mask", "geometric", [1, 1, 1.5, 1.5]),
    ],
)
def test_importance_weights_by_hand(correction, level, weights):
    settings = AlgorithmSettings(name="decoupled-ppo", correction=correction, correction_level=level)
    log_ratios = torch.tensor([4, 0.25, 1.5, 1.5]).log()
    found, _ = importance_weights(log_ratios, torch.zeros(4), Sequences.of([2, 2]), settings)
    assert found.tolist() == approx(weights)


def test_the_masks_by_hand():
    log_ratios = torch.tensor([-1.0, -0.2, -1, -0.2, -0.9, 0])
    advantages = torch.tensor([-1.0, -1, 1, 1, -1, -1])
    assert sequence_mask(log_ratios, advantages, Sequences.of([2, 2, 2]), 0.5).tolist() == [1, 1, 0, 0, 0, 0]
    # Squares that count: 0.01, 0.09, 0.25, 0.01. Their mean is 0.09, and without the largest 0.037.
    log_ratios = torch.tensor([0.1, 0.3, -0.5, 3, -0.1, -3])
    advantages = torch.tensor([1.0, 1, -1, -1, -1, 1])
    assert second_moment_mask(log_ratios, advantages, 0.04).tolist() == [0, 0, 1, 0, 0, 0]
    assert not second_moment_mask(torch.zeros(3), torch.ones(3), 0.04).any()
