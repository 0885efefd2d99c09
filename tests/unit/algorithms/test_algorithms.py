import math

import pytest
import torch
from pytest import approx

from freewheel.algorithms.advantages import gae, group
from freewheel.algorithms.diagnostics import explained_variance, kl_estimate
from freewheel.algorithms.normalizers import per_sequence, per_token
from freewheel.algorithms.objectives import ObjectiveInputs, clipped, clipped_value_loss
from freewheel.algorithms.sequences import Sequences
from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.config.sections.workers import OptimizerSettings
from freewheel.model.ranks import SINGLE_RANK
from freewheel.monitoring.eval_scores import interval, pass_at
from freewheel.records import total_reward
from freewheel.trainer.muon import Muon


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


def test_normalizers():
    assert per_token(torch.tensor([1, 3]), 9).tolist() == approx([0.25, 0.25])
    assert per_sequence(torch.tensor([1, 4]), 9).tolist() == approx([0.5, 0.125])


def test_diagnostics_by_hand():
    assert kl_estimate([math.log(2), 0], [0, 0]) == approx((1 - math.log(2)) / 2)
    assert explained_variance([0, 0.5], [0, 1]) == approx(0.75)
    assert explained_variance([0, 0.5], [1, 1]) == 0


def test_the_presets():
    ppo, grpo = AlgorithmSettings(name="ppo"), AlgorithmSettings(name="grpo", divide_by_std=False)
    assert (ppo.advantage, ppo.gamma, ppo.gae_lambda) == ("gae", 1, 1)
    assert (ppo.clip_low, ppo.clip_high, ppo.value_clip, ppo.value_weight) == (0.2, 0.2, 0.2, 0.5)
    assert (grpo.advantage, grpo.divide_by_std) == ("group", False)


def test_the_learning_rate_warms_up_and_decays():
    settings = OptimizerSettings(warmup_steps=2, decay_share=0.5)
    assert [settings.lr_scale(step, 8) for step in range(1, 9)] == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("shape", [(24, 8), (8, 24)])
def test_muon_agrees_with_torchs(shape):
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.ones(shape)) for _ in range(2))
    optimizers = [
        Muon({ours: ours.shape}, SINGLE_RANK),
        torch.optim.Muon([theirs], lr=0.1, weight_decay=0.05),
    ]
    optimizers[0].param_groups[0].update(lr=0.1, weight_decay=0.05)
    for _ in range(3):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - 1).norm()  # theirs iterates in bf16


def test_pass_at_k_and_intervals_by_hand():
    assert [pass_at(k, [1, 0, 0, 0]) for k in (1, 2, 4)] == approx([0.25, 0.5, 1])
    assert interval([1.0] * 8 + [0.0] * 2) == approx((0.4902, 0.9433), abs=1e-4)
    assert interval([0.2, 0.4, 0.6]) == approx((0.4 - 0.2263, 0.4 + 0.2263), abs=1e-4)
