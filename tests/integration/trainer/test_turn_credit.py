"""The gradients of the advantages by turn, against a plain reference that takes one turn at a time."""

from statistics import fmean, stdev

import pytest
import torch

from support.models import (
    action_logprobs,
    branching_traces,
    make_record,
    make_trainer,
    step_with_gradients,
)
from support.training import assert_same_gradients, nearly_on_policy

GAMMA = 0.9
LAMBDA = 0.5
REWARDS = [[0.2, 0.0, 0.0, 1.0], [0.0, 0.5], [1.0], [0.0], [0.3], [1.0], [0.0]]
GROUPS = [0, 0, 0, 1, 1, 1, 1]


def plain_advantages(name, values):
    """For each episode, each turn's advantage."""
    returns = [
        [sum(GAMMA**delay * reward for delay, reward in enumerate(own[turn:])) for turn in range(len(own))]
        for own in REWARDS
    ]
    if name == "rebn":
        batch = [value for own in returns for value in own]
        return [[(value - fmean(batch)) / stdev(batch) for value in own] for own in returns]
    advantages = []
    for episode, rewards in enumerate(REWARDS):
        group = [other for other in range(len(GROUPS)) if GROUPS[other] == GROUPS[episode]]
        following = [*values[episode][1:], 0]
        errors = [
            r + GAMMA * after - v for r, after, v in zip(rewards, following, values[episode], strict=True)
        ]
        advantages.append([])
        for turn in range(len(rewards)):
            if name == "turn-gae":
                advantage = sum(
                    (GAMMA * LAMBDA) ** delay * error for delay, error in enumerate(errors[turn:])
                )
            else:  # `make_record` gives a group's turns of one index the same observation
                advantage = sum(rewards) - fmean(
                    sum(REWARDS[other]) for other in group for _ in REWARDS[other]
                )
                alike = [returns[other][turn] for other in group if turn < len(REWARDS[other])]
                advantage += returns[episode][turn] - fmean(alike)
            advantages[-1].append(advantage)
    return advantages


def plain_turns(model, critic, traces):
    """Each turn's log-probabilities, those that it was sampled with, and the value before it."""
    for trace in traces:
        acted = torch.tensor(list(trace.action_mask), dtype=torch.bool)
        hidden = model(torch.tensor([list(trace.tokens)]), output_hidden_states=True).hidden_states[-1]
        columns = [action_logprobs(model, trace), torch.tensor(list(trace.logprobs))[acted]]
        columns.append(hidden[0, :-1][acted[1:]] @ critic[0])
        for pi, mu, values in zip(*(column.split(trace.turn_sizes) for column in columns), strict=True):
            yield pi, mu, values[0]


@pytest.mark.parametrize("budget", [4096, 1])
@pytest.mark.parametrize("name", ["rebn", "gigpo", "turn-gae"])
def test_the_gradient_equals_a_plain_reference(model, name, budget):
    first, second, *others = branching_traces()
    plain = nearly_on_policy(model, [first, second, *others], 1.0)
    traces = [first + second, *others]  # the first episode's context was rewritten
    algorithm = {"advantage": name, "gamma": GAMMA} | ({"gae_lambda": LAMBDA} if name == "turn-gae" else {})
    trainer = make_trainer(model, algorithm)
    critic = (0.05 * torch.randn(1, 64, generator=torch.manual_seed(0))).requires_grad_()
    if trainer.critic:
        trainer.critic.weight.data.copy_(critic)

    turns = [list(plain_turns(plain, critic, episode)) for episode in traces]
    advantages = plain_advantages(name, [[value.item() for *_, value in own] for own in turns])
    loss = 0
    for own_turns, own_advantages in zip(turns, advantages, strict=True):
        for (pi, mu, value), advantage in zip(own_turns, own_advantages, strict=True):
            ratio = (pi - mu).exp()
            loss -= torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).sum()
            if trainer.critic:
                loss += 0.5 * len(pi) * (value - value.item() - advantage).square()
    (loss / sum(trace.action_tokens for episode in traces for trace in episode)).backward()

    _, gradients = step_with_gradients(trainer, make_record(traces, REWARDS, GROUPS, budget), traces)
    assert_same_gradients(
        gradients, plain, {"value_head": critic.grad} if trainer.critic else None, atol=1e-5
    )
