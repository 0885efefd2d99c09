"""The trainer's log-probabilities, gradients and updates, against plain transformers and torch."""

import math

import pytest
import torch
from pytest import approx

from freewheel.model import head
from freewheel.trainer.plan import cut_micro_batches

from support.models import (
    action_logprobs,
    branching_traces,
    make_record,
    make_trainer,
    plain_model,
    random_tokens,
    step_with_gradients,
    trace_of,
)
from support.training import GROUPS, REWARDS, assert_same_gradients, nearly_on_policy, planned_step


def discounted_sum(values, discount):
    return sum(discount**delay * value for delay, value in enumerate(values))


def surrogate(model, trace, advantages, temperature):
    sampler = torch.tensor([p for p, acted in zip(trace.logprobs, trace.action_mask, strict=True) if acted])
    ratio = (action_logprobs(model, trace, temperature) - sampler).exp()
    return torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


def test_packed_logprobs_and_entropy_equal_plain_transformers(each_model):
    traces = branching_traces()
    trainer = make_trainer(each_model)
    model = plain_model(each_model)
    pack = trainer.pack([(episode, 0) for episode in range(len(traces))], traces)
    predictions = trainer.predict(pack, 0.7)
    assert len(pack.tokens_T) < sum(len(episode[0]) for episode in traces) / 3
    for (episode, _), found in pack.by_sequence(predictions.logprobs_A).items():
        torch.testing.assert_close(found, action_logprobs(model, traces[episode][0], 0.7), atol=2e-5, rtol=0)
    logits = model(torch.tensor([list(traces[6][0].tokens[:-1])])).logits[0, -1]
    entropy = torch.distributions.Categorical(logits=logits / 0.7).entropy().item()
    assert pack.by_sequence(predictions.entropy_A)[6, 0].item() == approx(entropy, abs=1e-4)


@pytest.mark.parametrize(
    ("budget", "checkpointing", "head_rows"),
    [(4096, False, 999), (45, False, 999), (1, False, 999), (4096, True, 5)],
)
def test_grpo_gradients_equal_plain_transformers_under_every_split(
    each_model, budget, checkpointing, head_rows, monkeypatch
):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", head_rows * 259)
    traces = branching_traces()
    model = nearly_on_policy(each_model, traces, 0.7)
    rewards = torch.tensor(REWARDS).view(2, 4)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)).flatten()
    gains = [
        surrogate(model, episode[0], A, 0.7).mean() for episode, A in zip(traces, advantages, strict=True)
    ]
    loss = -torch.stack(gains).mean()
    loss.backward()

    trainer = make_trainer(each_model, {"name": "grpo"}, activation_checkpointing=checkpointing)
    layer_runs = []
    trainer.policy.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: layer_runs.append(1))
    record = make_record(traces, REWARDS, GROUPS, budget, 0.7)
    result, gradients = step_with_gradients(trainer, record, traces)
    assert result.metrics["loss"] == approx(loss.item(), abs=1e-5)
    assert 0.05 < result.metrics["clip_fraction"] < 0.5
    assert len(layer_runs) == len(record.updates[0]) * (2 if checkpointing else 1)
    assert_same_gradients(gradients, model)


@pytest.mark.parametrize("budget", [4096, 1])
@pytest.mark.parametrize("rewritten", [False, True])
def test_ppo_gradients_equal_a_plain_reference(model, budget, rewritten):
    traces = branching_traces()
    rewards = [[0.25, 1.0], [0.0, 0.0], [-0.5, 0.5], [0.0], [1.0], [0.0], [0.0], [1.0]]
    if rewritten:
        traces[0].append(trace_of(random_tokens(12, 20), random_tokens(3, 21)))
        rewards[0].append(2.0)
    plain = nearly_on_policy(model, traces, 1.0)
    critic = (0.05 * torch.randn(1, 64)).requires_grad_()

    losses = []
    for episode, turn_rewards in zip(traces, rewards, strict=True):
        values = []
        token_rewards = []
        unpaid = list(turn_rewards)
        for trace in episode:
            hidden = plain.model(torch.tensor([list(trace.tokens)])).last_hidden_state[0]
            for position in (p for p, acted in enumerate(trace.action_mask) if acted):
                values.append(hidden[position - 1] @ critic[0])
                token_rewards.append(unpaid.pop(0) if position + 1 in trace.turn_ends else 0.0)
        values = torch.stack(values)
        fixed = [*values.tolist(), 0.0]
        deltas = [reward + fixed[k + 1] - fixed[k] for k, reward in enumerate(token_rewards)]
        advantages = torch.tensor([discounted_sum(deltas[k:], 0.95) for k in range(len(deltas))])
        by_trace = advantages.split([trace.action_tokens for trace in episode])
        gain = torch.cat([surrogate(plain, t, A, 1.0) for t, A in zip(episode, by_trace, strict=True)])
        losses.append(0.5 * (values - (advantages + values.detach())).square() - gain)
    torch.cat(losses).mean().backward()

    trainer = make_trainer(model, {"name": "ppo", "gae_lambda": 0.95})
    assert trainer.critic.weight.shape == (1, 64) and not trainer.critic.weight.any()
    trainer.critic.weight.data.copy_(critic)
    _, gradients = step_with_gradients(trainer, make_record(traces, rewards, GROUPS, budget), traces)
    assert_same_gradients(gradients, plain, {"value_head": critic.grad})


@pytest.mark.parametrize("budget", [1, 4096])
def test_the_loss_is_a_mean_over_all_tokens_not_over_micro_batches(model, budget):
    # A value head at zero makes the token losses [4] and [0, 0, 0].
    traces = [[trace_of([3], [4])], [trace_of([5], [6, 7, 8])]]
    nearly_on_policy(model, traces, 1.0)
    traces[0][0].logprobs[1] = action_logprobs(plain_model(model), traces[0][0]).item()
    trainer = make_trainer(model, {"name": "ppo", "value_weight": 0.0})
    record = make_record(traces, [-4.0, 0.0], budget=budget)
    assert len(record.updates[0]) == (2 if budget == 1 else 1)
    assert trainer.step(record, traces).metrics["loss"] == approx(1.0, abs=1e-4)


@pytest.mark.parametrize("episodes", [0, 8])
def test_a_batch_with_no_token_to_train_on_changes_nothing(model, episodes):
    traces = branching_traces()
    trainer = make_trainer(model, {"name": "grpo"}, lr=0.1, weight_decay=0.1)
    trainer.step(make_record(traces, REWARDS, GROUPS), traces)  # so that there is momentum to coast on
    before = {name: value.clone() for name, value in trainer.policy.model.state_dict().items()}
    result = trainer.step(planned_step(traces[:episodes], [0.35] * 8), traces[:episodes])
    assert result.applied_updates == 0
    assert all(math.isfinite(value) for value in result.metrics.values())
    assert all(torch.equal(value, before[name]) for name, value in trainer.policy.model.state_dict().items())


def test_a_gradient_that_is_not_finite_is_not_applied(model):
    traces = branching_traces()
    trainer = make_trainer(model, {"name": "ppo"}, lr=0.1)
    result = trainer.step(make_record(traces, [1e38] * 8), traces)
    assert (result.applied_updates, result.non_finite_updates) == (0, 1)
    assert all(parameter.isfinite().all() for parameter in trainer.policy.model.parameters())


def test_a_sequence_over_the_budget_runs_alone(model):
    traces = [
        [trace_of(random_tokens(count - 10, count), random_tokens(10, 1))] for count in (100, 5000, 101)
    ]
    record = make_record(traces, [0.0] * 3, budget=4096)
    assert [(1, 0)] in record.updates[0]
    assert make_trainer(model).step(record, traces).packed_tokens >= 5000 + 100 + 101 - 5


def test_updates_match_plain_adamw_with_clipping_and_a_scaled_rate(model):
    traces = branching_traces()
    plain = plain_model(model)
    minibatches = [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 2, 3]]
    optimizer = torch.optim.AdamW(plain.parameters(), lr=5e-4, weight_decay=0.0)
    for minibatch in minibatches:
        optimizer.zero_grad()
        (-torch.cat([action_logprobs(plain, traces[episode][0]) for episode in minibatch]).mean()).backward()
        assert torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5) > 0.5
        optimizer.step()
    trainer = make_trainer(model, lr=1e-3, max_grad_norm=0.5)
    updates = [cut_micro_batches(traces, minibatch, 4096) for minibatch in minibatches]
    record = make_record(traces, REWARDS, updates=updates, minibatches=minibatches, lr_scale=0.5)
    assert trainer.step(record, traces).applied_updates == 3
    for ours, theirs in zip(trainer.policy.model.parameters(), plain.parameters(), strict=True):
        assert (ours - theirs).abs().mean() < 1e-6


def test_mismatch_counts_only_tokens_of_the_weights_being_trained(model):
    fresh = trace_of([3, 4], [5, 6], version=4)
    old = trace_of([7, 8], [9, 10], logprob=-1.0, version=2)
    fresh.logprobs[2], fresh.logprobs[3] = action_logprobs(plain_model(model), fresh).tolist()
    traces = [[fresh], [old]]
    metrics = (
        make_trainer(model, {"name": "grpo"}).step(make_record(traces, [1.0, 0.0], step=5), traces).metrics
    )
    assert metrics["mismatch_kl"] < 1e-9 and metrics["mismatch_max"] < 1e-4
    assert metrics["drift_kl"] > 1


def test_bf16_compute_keeps_fp32_weights(model):
    traces = branching_traces()
    record = make_record(traces, REWARDS)
    exact = make_trainer(model).step(record, traces).metrics["loss"]
    trainer = make_trainer(model, dtype=torch.bfloat16)
    rounded = trainer.step(record, traces).metrics["loss"]
    assert rounded != exact and rounded == approx(exact, rel=0.01)
    assert trainer.policy.model.dtype == torch.float32
