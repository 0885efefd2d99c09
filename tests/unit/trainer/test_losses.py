import torch
from pytest import approx

from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.config.sections.schedule import ScheduleSettings
from freewheel.schedule.scheduler import RunShape, Scheduler
from freewheel.trainer.advantages import Advantages
from freewheel.trainer.losses import PolicyLoss, Predictions
from freewheel.trainer.packing import Pack

from support.models import (
    CPU,
    make_record,
    trace_of,
)


def token_losses(settings, traces, rewards, values=None):
    """With a ratio of 1 and no value loss, a token's loss is minus its advantage."""
    pack = Pack({(index, 0): episode[0] for index, episode in enumerate(traces)}, CPU)
    logprobs = torch.full((len(pack.actions_A),), -5.0)
    values_A = None if values is None else values[pack.predictors_R][pack.rows_A]
    settings = AlgorithmSettings(**settings)
    loss = PolicyLoss(settings, Advantages(settings, make_record(traces, rewards), traces), traces)
    return loss(pack, Predictions(logprobs, logprobs, values_A))[0]


def test_gae_skips_observations():
    # After the prompt's one token the action mask is [1, 0, 0, 1, 0].
    traces = [[trace_of([9], [5], [6, 7], [8], [3])]]
    settings = {"name": "ppo", "gae_lambda": 0.5, "value_weight": 0.0}
    losses = token_losses(settings, traces, [1.0], torch.tensor([0.5, 9, 9, 0.6, 9]))
    assert (-losses).tolist() == approx([0.3, 0.4])


def test_a_group_that_lost_an_episode_centres_on_the_others():
    scheduler = Scheduler(ScheduleSettings(), RunShape(1, 1, 4, False), {"a": 1}, lambda: 0.0)
    scheduler.publish(0)
    for slot, reward in zip(scheduler.to_start, [1.0, 1.0, 0.0, 0.0], strict=True):
        scheduler.fail(slot) if slot.id == 1 else scheduler.finish(slot, 0, reward)
    slots = scheduler.take_batch().slots
    traces = [[trace_of([3 + slot.id], [5])] for slot in slots]
    losses = token_losses({"name": "grpo", "divide_by_std": False}, traces, [slot.reward for slot in slots])
    assert (-losses).tolist() == approx([0.667, -0.333, -0.333], abs=1e-3)
