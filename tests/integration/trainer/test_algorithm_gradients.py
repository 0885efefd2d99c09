"""Every way of combining an algorithm's parts, against a plain, slow reference."""

import copy

import pytest
import torch
from pytest import approx

import freewheel as fw
from freewheel.algorithms.lengths import segment_sizes
from freewheel.config.sections.algorithm import PRESETS, AlgorithmSettings
from freewheel.model import head
from freewheel.trainer.moving_average import MovingAverage
from freewheel.trainer.plan import cut_micro_batches

from support.models import (
    action_logprobs,
    branching_traces,
    make_record,
    make_trainer,
    plain_model,
    step_with_gradients,
)
from support.training import GROUPS, REWARDS, assert_same_gradients, nearly_on_policy

TEMPERATURE = 0.7


def plain_advantages(settings, traces, rewards):
    advantages = []
    for episode, reward in enumerate(rewards):
        own = [other for other, group in zip(rewards, GROUPS, strict=True) if group == GROUPS[episode]]
        baseline = (
            (sum(own) - reward) / (len(own) - 1)
            if settings.advantage == "leave-one-out"
            else sum(own) / len(own)
        )
        advantages.append(
            (reward - baseline) / (torch.tensor(own).std().item() if settings.divide_by_std else 1)
        )
        if settings.advantage == "maxrl":
            advantages[-1] /= baseline
    if settings.advantage == "reinforce++":
        tokens = torch.tensor(
            [
                advantage
                for advantage, episode in zip(advantages, traces, strict=True)
                for _ in range(episode[0].action_tokens)
            ]
        )
        advantages = [
            ((advantage - tokens.mean()) / tokens.std(correction=0)).item() for advantage in advantages
        ]
    return advantages


def plain_loss(settings, traces, model, proximal, reference, critic=None):
    """The formulas by the letter, one example at a time."""
    examples = []
    for (trace,), advantage, reward in zip(
        traces, plain_advantages(settings, traces, REWARDS), REWARDS, strict=True
    ):
        acted = torch.tensor(list(trace.action_mask), dtype=torch.bool)
        output = model(torch.tensor([list(trace.tokens)]), output_hidden_states=True)
        entropy = torch.distributions.Categorical(
            logits=output.logits[0, :-1][acted[1:]] / TEMPERATURE
        ).entropy()
        columns = [
            action_logprobs(model, trace, TEMPERATURE),
            torch.tensor(list(trace.logprobs))[acted],
            entropy,
        ]
        columns += [action_logprobs(policy, trace, TEMPERATURE).detach() for policy in (proximal, reference)]
        columns.append(output.hidden_states[-1][0, :-1][acted[1:]])
        sizes = segment_sizes(trace, settings.segment_tokens)
        share = 1 / len(sizes) if settings.divide_by_segments else 1
        for parts in zip(*(column.split(sizes) for column in columns), strict=True):
            examples.append((*parts, advantage * share, reward))
    ranked = sorted((x * x for pi, mu, *_, A, _ in examples for x in (pi - mu).tolist() if x * A > 0))
    while ranked and sum(ranked) / len(ranked) > settings.m2po_limit:
        ranked.pop()
    total = 0
    for pi, mu, entropy, prox, ref, hidden, A, reward in examples:
        value_loss = 0
        if critic is not None:
            value = hidden[0] @ critic[0]
            A = reward - value.item()
            value_loss = 0.5 * (value - reward).square()
        centre = mu
        weight = torch.ones(len(mu))
        if settings.objective in ("decoupled", "ewma") or settings.correction in ("truncate", "mask"):
            centre = prox
            weight = (prox - mu).exp()
            weight = {
                "token": weight,
                "sequence": weight.prod(),
                "geometric": weight.prod() ** (1 / len(mu)),
            }[settings.correction_level]
        if settings.correction == "truncate":
            weight = weight.clamp(max=settings.correction_high)
        if settings.correction == "mask":
            weight = weight * (weight >= settings.correction_low) * (weight <= settings.correction_high)
        if (
            settings.correction == "sequence-mask"
            and A < 0
            and (mu - pi).mean() > settings.sequence_mask_limit
        ):
            weight = 0
        if settings.correction == "m2po":
            weight = torch.tensor([float(x * A <= 0 or x * x <= ranked[-1]) for x in (pi - mu).tolist()])
        ratio = (
            (pi - centre).mean().exp().expand(len(pi))
            if settings.objective == "gspo"
            else (pi - centre).exp()
        )
        gain = torch.minimum(ratio * A, ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high) * A)
        gain = {"unclipped": ratio * A, "cispo": ratio.detach().clamp(max=settings.cispo_cap) * A * pi}.get(
            settings.objective, gain
        )
        if settings.objective == "sapo":
            tau = 1 if A > 0 else 1.05
            gain = 4 / tau * torch.sigmoid(tau * (ratio - 1)) * A
        if settings.objective == "dppo":
            moved = (pi.exp() - mu.exp()) * (1 if A > 0 else -1)
            gain = (moved <= (settings.dppo_limit or 0.15)) * ratio.detach() * A * pi
        kl = (ref - pi).exp() - 1 - (ref - pi)
        losses = value_loss + settings.kl_weight * kl - weight * gain - settings.entropy_bonus * entropy
        tokens = sum(len(example[0]) for example in examples)
        divisors = {"token": tokens, "sequence": len(pi) * len(examples), "constant": 7 * len(examples)}
        total = total + losses.sum() / divisors[settings.normalizer]
    return total


COMBINATIONS = [
    *(
        {"name": name}
        for name in PRESETS
        if name != "distill" and AlgorithmSettings(name=name).advantage_spec.unit == "sequence"
    ),
    {"name": "dppo", "dppo_limit": 2e-4},
    {"name": "cispo", "cispo_cap": 1.1},
    {"name": "grpo", "correction": "truncate", "correction_high": 1.1},
    {"name": "ppo-ewma", "correction": "truncate", "correction_level": "sequence"},
    {"name": "decoupled-ppo", "correction": "mask", "correction_low": 0.8, "correction_high": 1.2},
    {"name": "gspo", "correction": "mask", "correction_level": "geometric", "correction_low": 0.95},
    {"name": "cispo", "correction": "sequence-mask", "sequence_mask_limit": 0.0},
    {"name": "grpo", "entropy_bonus": 0.3, "kl_weight": 0.5},
    {"name": "grpo", "segment_tokens": 8},
    {"name": "gspo", "segment_tokens": 8, "divide_by_segments": True},
    {"name": "ppo", "advantage": "segment-value", "segment_tokens": 8, "normalizer": "sequence"},
]


def nudge(parameters, seed):
    torch.manual_seed(seed)
    for parameter in parameters:
        parameter.data += 0.003 * torch.randn_like(parameter)


@pytest.mark.parametrize("budget", [4096, 1])
@pytest.mark.parametrize(
    "algorithm", COMBINATIONS, ids=lambda algorithm: " ".join(map(str, algorithm.values()))
)
def test_the_gradient_equals_a_plain_reference_under_every_split(model, algorithm, budget, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 5 * 259)
    algorithm = algorithm | (
        {"normalizer_tokens": 7} if AlgorithmSettings(**algorithm).normalizer == "constant" else {}
    )
    traces = branching_traces()
    settings = AlgorithmSettings(**algorithm)
    start = nearly_on_policy(model, traces, TEMPERATURE)
    trainer = make_trainer(model, algorithm)
    plain = copy.deepcopy(start)
    trainer.average = MovingAverage(trainer.policy.trainable)
    for module in (trainer.policy.model, plain):  # so that the average and the reference are other policies
        nudge(module.parameters(), 1)
    critic = (0.05 * torch.randn(1, 64)).requires_grad_() if trainer.critic else None
    if trainer.critic:
        trainer.critic.weight.data.copy_(critic)
    loss = plain_loss(
        settings, traces, plain, start if settings.objective == "ewma" else plain, start, critic
    )
    loss.backward()
    result, gradients = step_with_gradients(
        trainer, make_record(traces, REWARDS, GROUPS, budget, TEMPERATURE), traces
    )
    assert result.metrics["loss"] == approx(loss.item(), abs=1e-4)
    assert_same_gradients(
        gradients, plain, {"value_head": critic.grad} if trainer.critic else None, atol=1e-5
    )
    if settings.correction != "none":
        assert 0 < result.metrics["corrected_fraction"] < 1


@pytest.mark.parametrize("name", ["decoupled-ppo", "ppo-ewma"])
def test_a_second_update_is_centred_on_the_policy_before_the_batch_or_on_the_average(model, name):
    traces = branching_traces()
    settings = AlgorithmSettings(name=name)
    start = nearly_on_policy(model, traces, TEMPERATURE)
    updates = [cut_micro_batches(traces, range(8), 4096)]
    once, twice = (make_trainer(model, {"name": name}, lr=1e-3) for _ in range(2))
    once.step(make_record(traces, REWARDS, GROUPS, temperature=TEMPERATURE), traces)
    plain = plain_model(model)
    proximal = copy.deepcopy(start)
    plain.load_state_dict(once.policy.model.state_dict())
    if name == "ppo-ewma":
        for average, moved in zip(proximal.parameters(), plain.parameters(), strict=True):
            average.data = (moved.data + 0.667 * average.data) / 1.667
    plain_loss(settings, traces, plain, proximal, start).backward()
    record = make_record(
        traces, REWARDS, GROUPS, temperature=TEMPERATURE, updates=updates * 2, minibatches=[[*range(8)]] * 2
    )
    result, gradients = step_with_gradients(twice, record, traces)
    assert result.metrics["clip_fraction"] > 0.05
    assert_same_gradients(gradients, plain, atol=1e-5)


def test_the_average_is_checkpointed_with_its_weight(model, tmp_path):
    traces = branching_traces()
    algorithm = {"name": "ppo-ewma", "advantage": "gae"}
    nearly_on_policy(model, traces, 1.0)
    first = make_trainer(model, algorithm, lr=1e-3)
    second = make_trainer(model, algorithm, lr=1e-3)
    record = make_record(traces, REWARDS, GROUPS)
    first.step(record, traces)
    first.copy_state().write(tmp_path)
    second.restore(tmp_path)
    for trainer in (first, second) * 2:
        trainer.step(record, traces)
    assert all(map(torch.equal, first.average.values.values(), second.average.values.values()))
    assert all(map(torch.equal, first.policy.model.parameters(), second.policy.model.parameters()))


def test_a_critic_warms_up_alone_and_its_head_can_start_another_run(model, tmp_path):
    traces = branching_traces()
    algorithm = {"name": "ppo", "critic_warmup_steps": 1}
    trainer = make_trainer(model, algorithm, lr=0.01, weight_decay=0.1)
    before = plain_model(model)
    for step in (1, 2):
        trainer.step(make_record(traces, REWARDS, GROUPS, step=step), traces)
        assert all(map(torch.equal, trainer.policy.model.parameters(), before.parameters())) == (step == 1)
        assert trainer.critic.weight.any()
    trainer.copy_state().write(tmp_path)
    warm = make_trainer(model, {"name": "ppo", "value_head": str(tmp_path)})
    assert torch.equal(warm.critic.weight, trainer.critic.weight)
    with pytest.raises(fw.InputError, match=r"value_head\.weight of shape \[1, 64\]"):
        make_trainer(model, {"name": "ppo", "value_head": str(tmp_path / "model.safetensors")})


OWN = """
import torch

def best_only(rewards):
    return (rewards == rewards.max()).float()

def reinforce(logprobs, old_logprobs, advantages):
    return logprobs.mean() * advantages

def scalar(rewards):
    return rewards.mean()

def detached(logprobs, old_logprobs, advantages):
    return old_logprobs

def broken(rewards):
    return rewards[7]
"""


def test_a_users_own_advantage_and_objective_are_trained_with(model, tmp_path):
    file = tmp_path / "own.py"
    file.write_text(OWN)
    traces = branching_traces()
    plain = plain_model(model)
    best = [
        action_logprobs(plain, episode[0])
        for episode, reward in zip(traces, REWARDS, strict=True)
        if reward == 1
    ]
    (-torch.cat(best).sum() / sum(episode[0].action_tokens for episode in traces)).backward()
    trainer = make_trainer(model, {"advantage": f"{file}:best_only", "objective": f"{file}:reinforce"})
    assert_same_gradients(
        step_with_gradients(trainer, make_record(traces, REWARDS, GROUPS), traces)[1], plain
    )


@pytest.mark.parametrize(
    ("key", "part", "problem"),
    [
        ("advantage", "own.py:best", "Did you mean|Choose from"),
        ("advantage", "own.py:scalar", r"returned shape \[\]"),
        ("advantage", "own.py:broken", "IndexError.*line 17"),
        ("advantage", "own.py:reinforce", r"called as reinforce\(rewards\)"),
        ("objective", "own.py:detached", "no gradient"),
        ("objective", "none.py:reinforce", "does not exist"),
    ],
)
def test_a_mistake_in_a_plug_in_is_named_before_the_run_starts(model, tmp_path, key, part, problem):
    (tmp_path / "own.py").write_text(OWN)
    with pytest.raises(fw.InputError, match=problem):
        make_trainer(model, {key: str(tmp_path / part)})
