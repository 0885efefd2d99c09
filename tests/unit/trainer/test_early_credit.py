"""The default algorithm credits the first turn of a long episode, and stored runs keep their own."""

import pytest
import torch

from freewheel.config.loading import load_recipe
from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.config.stored import dump_recipe
from freewheel.records import StepRecord
from freewheel.trainer.advantages import Advantages

from support.models import trace_of


def first_advantages(settings):
    """Of a rewarded and an unrewarded episode, in each of which 300 sampled tokens follow the first."""
    traces = [[trace_of([9], [first], [7], [8] * 300)] for first in (5, 6)]
    record = StepRecord(1, [0, 1], [0, 0], [[0.0, 1.0], [0.0, 0.0]], [], [], 1.0, 1.0, 1.0, 0, 1)
    advantages = Advantages(settings, record, traces)
    if settings.has_critic:
        advantages.add_values({(episode, 0): torch.zeros(301) for episode in range(2)})
    return [advantages.per_token[episode, 0][0].item() for episode in range(2)]


@pytest.mark.parametrize("given", [{}, {"name": "ppo"}, {"name": "ppo-ewma", "advantage": "gae"}])
def test_the_whole_reward_reaches_the_first_turn(given):
    rewarded, unrewarded = first_advantages(AlgorithmSettings(**given))
    assert rewarded - unrewarded >= 1


def test_the_studys_recipe_keeps_the_published_lambda():
    rewarded, _ = first_advantages(load_recipe("qwen3-vanilla-ppo").algorithm)
    assert rewarded == pytest.approx(0.95**300, rel=1e-3)


@pytest.mark.parametrize("name", ["vault-ppo", "vault-grpo", "qwen3-compacted-ppo"])
def test_a_run_that_was_stored_under_the_old_default_keeps_it(tmp_path, name):
    stored = dump_recipe(load_recipe(name)).replace("gae_lambda = 1.0", "gae_lambda = 0.95")
    (tmp_path / "recipe.toml").write_text(stored)
    algorithm = load_recipe(tmp_path).algorithm
    assert algorithm.gae_lambda == AlgorithmSettings(**algorithm.model_dump()).gae_lambda == 0.95
