import pytest
import torch
from pytest import approx

from freewheel.algorithms.advantages import gae, group, leave_one_out, maxrl, whiten
from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.records import total_reward


@pytest.mark.parametrize("rewards", [[0.2] * 7, [0.35] * 8, [0.7]])
@pytest.mark.parametrize("divide", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_rewards_give_advantages_of_exactly_zero(rewards, divide, dtype):
    advantages = group(torch.tensor(rewards, dtype=dtype), AlgorithmSettings(divide_by_std=divide))
    assert advantages.tolist() == [0.0] * len(rewards)


def test_rewards_that_differ_only_by_rounding_tie():
    assert total_reward([0.1, 0.2]) == total_reward([0.3])


def test_a_small_difference_survives_a_bf16_run():
    with torch.autocast("cpu", torch.bfloat16):
        rewards = torch.tensor([1, 1, 1, 1.0078125], dtype=torch.bfloat16)
        advantages = group(rewards, AlgorithmSettings(divide_by_std=True))
    assert advantages.tolist() == approx([-0.5, -0.5, -0.5, 1.5], abs=1e-3)


def test_gae_by_hand():
    # deltas: 0.5 + 0.9 * 0.2 - 0.1 = 0.58, 0.9 * 0.4 - 0.2 = 0.16, 1 - 0.4 = 0.6
    advantages, targets = gae(torch.tensor([0.5, 0, 1]), torch.tensor([0.1, 0.2, 0.4]), gamma=0.9, lam=0.5)
    assert advantages.tolist() == approx([0.7735, 0.43, 0.6])
    assert targets.tolist() == approx([0.8735, 0.63, 1.0])


def test_leave_one_out_and_whitening_by_hand():
    assert leave_one_out(torch.tensor([1.0, 0, 0, 0.5]), AlgorithmSettings(name="rloo")).tolist() == approx(
        [5 / 6, -0.5, -0.5, 1 / 6]
    )
    assert leave_one_out(torch.tensor([0.7]), AlgorithmSettings(name="rloo")).tolist() == [0]
    # Tokens [0.5, -0.5, -0.5, -0.5]: mean -0.25, deviation sqrt(3) / 4.
    assert whiten(torch.tensor([0.5, -0.5]), torch.tensor([1, 3])).tolist() == approx([3**0.5, -(3**-0.5)])
    assert whiten(torch.zeros(2), torch.tensor([1, 3])).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([1, 0, 0, 0], [3, -1, -1, -1]),
        ([1, 1, 1, 0], [1 / 3, 1 / 3, 1 / 3, -1]),
        ([1, -1, -1, -1], [3, -1, -1, -1]),
        ([1, -0.999], [1, -1]),
        ([0, 0], [0, 0]),
        ([-2, -2], [0, 0]),
    ],
)
def test_maxrl_by_hand(rewards, expected):
    advantages = maxrl(torch.tensor(rewards, dtype=torch.float64), AlgorithmSettings(name="maxrl"))
    assert advantages.tolist() == approx(expected)
