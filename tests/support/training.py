"""A batch's rewards, and the helpers that compare a training step with a plain reference."""

from itertools import chain

import torch

from freewheel.config.loading import load_recipe
from freewheel.controller.step_plan import plan_step
from freewheel.records import Episode, Task

from support.models import (
    action_logprobs,
    plain_model,
)

REWARDS = [1.0, 0.0, 0.5, 0.0, 1.0, 0.0, 0.0, 1.0]
GROUPS = [0, 0, 0, 0, 1, 1, 1, 1]
"""For the eight episodes of `branching_traces`."""


def assert_same_gradients(found, model, extra=None, atol=2e-6):
    expected = {name: parameter.grad for name, parameter in model.named_parameters()} | (extra or {})
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        assert gradient.abs().max() > 0
        torch.testing.assert_close(found[name], gradient, atol=atol, rtol=1e-4)


def nearly_on_policy(folder, traces, temperature):
    """Give traces sampler log-probabilities close enough that some ratios are clipped and some are not."""
    model = plain_model(folder)
    torch.manual_seed(0)
    for trace in chain.from_iterable(traces):
        logprobs = action_logprobs(model, trace, temperature).detach()
        noisy = iter((logprobs + 0.25 * torch.randn_like(logprobs)).tolist())
        for position, acted in enumerate(trace.action_mask):
            if acted:
                trace.logprobs[position] = next(noisy)
    return model


def planned_step(traces, rewards, *overrides):
    episodes = [
        Episode(
            Task({}),
            source="vault",
            group=group,
            traces=episode,
            turn_rewards=[0.0] * (len(episode[0].turn_ends) - 1) + [reward],
        )
        for episode, group, reward in zip(traces, GROUPS, rewards, strict=False)
    ]
    return plan_step(load_recipe("vault-grpo", overrides), 1, episodes, threads=1, lr_factor=1.0)
