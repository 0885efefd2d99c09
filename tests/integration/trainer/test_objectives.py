"""Each part of an algorithm by hand, and every way of combining them against a plain, slow reference."""

import copy
import math

import pytest
import torch
from pytest import approx
from test_trainer import GROUPS, REWARDS, assert_same_gradients, nearly_on_policy, planned_step

import freewheel as fw
from freewheel.algorithms.advantages import leave_one_out, whiten
from freewheel.algorithms.corrections import importance_weights, second_moment_mask, sequence_mask
from freewheel.algorithms.lengths import overlong_share, segment_sizes
from freewheel.algorithms.normalizers import by_constant
from freewheel.algorithms.objectives import ObjectiveInputs, cispo, gspo, reference_kl, unclipped
from freewheel.algorithms.sequences import Sequences
from freewheel.config.loading import BUILT_IN, load_recipe
from freewheel.config.sections.algorithm import PRESETS, AlgorithmSettings
from freewheel.model import head
from freewheel.trainer.advantages import Advantages
from freewheel.trainer.moving_average import MovingAverage
from freewheel.trainer.plan import cut_micro_batches

from support.models import (
    action_logprobs,
    branching_traces,
    make_record,
    make_trainer,
    plain_model,
    step_with_gradients,
    trace_of,
)

TEMPERATURE = 0.7


def logs(*ratios):
    return torch.tensor(ratios).log()


def test_leave_one_out_and_whitening_by_hand():
    assert leave_one_out(torch.tensor([1.0, 0, 0, 0.5]), AlgorithmSettings(name="rloo")).tolist() == approx(
        [5 / 6, -0.5, -0.5, 1 / 6]
    )
    assert leave_one_out(torch.tensor([0.7]), AlgorithmSettings(name="rloo")).tolist() == [0]
    # Tokens [0.5, -0.5, -0.5, -0.5]: mean -0.25, deviation sqrt(3) / 4.
    assert whiten(torch.tensor([0.5, -0.5]), torch.tensor([1, 3])).tolist() == approx([3**0.5, -(3**-0.5)])
    assert whiten(torch.zeros(2), torch.tensor([1, 3])).tolist() == [0, 0]


def gain_and_gradient(objective, ratios, advantages, counts, **settings):
    logprobs = (logs(*ratios) - 1).requires_grad_()
    tokens = ObjectiveInputs(
        logprobs, -torch.ones(len(ratios)), torch.tensor(advantages), Sequences.of(counts)
    )
    gain, cut = objective(tokens, AlgorithmSettings(**settings))
    gain.sum().backward()
    return gain.tolist(), logprobs.grad.tolist(), cut.tolist()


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
    found, _ = importance_weights(logs(4, 0.25, 1.5, 1.5), torch.zeros(4), Sequences.of([2, 2]), settings)
    assert found.tolist() == approx(weights)


def test_the_masks_by_hand():
    log_ratios, advantages = (
        torch.tensor([-1.0, -0.2, -1, -0.2, -0.9, 0]),
        torch.tensor([-1.0, -1, 1, 1, -1, -1]),
    )
    assert sequence_mask(log_ratios, advantages, Sequences.of([2, 2, 2]), 0.5).tolist() == [1, 1, 0, 0, 0, 0]
    # Squares that count: 0.01, 0.09, 0.25, 0.01. Their mean is 0.09, and without the largest 0.037.
    log_ratios, advantages = (
        torch.tensor([0.1, 0.3, -0.5, 3, -0.1, -3]),
        torch.tensor([1.0, 1, -1, -1, -1, 1]),
    )
    assert second_moment_mask(log_ratios, advantages, 0.04).tolist() == [0, 0, 1, 0, 0, 0]
    assert not second_moment_mask(torch.zeros(3), torch.ones(3), 0.04).any()


def test_the_constant_normaliser_and_the_kl_by_hand():
    assert by_constant(torch.tensor([1, 30]), 50).tolist() == approx([0.01, 0.01])
    assert reference_kl(logs(0.2, 0.3), logs(0.4, 0.3)).tolist() == approx([1 - math.log(2), 0])


def test_the_moving_average_of_0_1_2_with_beta_one_half():
    average, seen = MovingAverage({"weight": (weight := torch.zeros(1))}), [0.0]
    for value in (1, 2):
        weight.fill_(value)
        average.update(0.5)
        with average.swapped_in():
            seen.append(weight.item())
    assert seen == approx([0, 2 / 3, 10 / 7]) and weight.item() == 2


def test_segments_take_whole_turns_and_their_advantages_stop_summing_to_zero():
    # New tokens by turn: 2, 3 + 1, 4 + 2, 9 + 1.
    long = trace_of([1] * 20, [2] * 2, [1] * 3, [2], [1] * 4, [2] * 2, [1] * 9, [2])
    assert [segment_sizes(long, budget) for budget in (None, 22, 12, 6, 1)] == [
        [6],
        [6],
        [5, 1],
        [3, 2, 1],
        [2, 1, 2, 1],
    ]
    traces = [[long], [trace_of([1], [2])]]

    def credit(**settings):
        return Advantages(
            AlgorithmSettings(name="dr-grpo", segment_tokens=6, **settings),
            make_record(traces, [0.0, 1.0]),
            traces,
        )

    assert credit().metrics == approx({"segments": 2, "baseline_residual": abs(3 * -0.5 + 0.5) / 0.5**0.5})
    assert credit(divide_by_segments=True).metrics == approx({"segments": 2, "baseline_residual": 0})


def test_the_overlong_penalty_ramps_up_over_the_last_fifth_of_a_limit():
    shares = [overlong_share([trace_of([1], [2] * length)], 100, 1000, 0.2) for length in (80, 90, 100)]
    assert shares == approx([0, 0.5, 1]) and overlong_share(
        [trace_of([1] * 949, [2])], 100, 1000, 0.2
    ) == approx(0.75)
    traces = [[trace_of([1], [2] * length)] for length in (10, 48, 44, 10)]
    record = planned_step(traces, [1.0, 1.0, 1.0, 0.0], "algorithm.name=dapo")
    assert [*map(sum, record.rewards)] == approx([1, 0, 1 - (44 - 38.4) / 9.6, 0])


def plain_advantages(settings, traces, rewards):
    advantages = []
    for episode, reward in enumerate(rewards):
        own = [each for each, group in zip(rewards, GROUPS, strict=True) if group == GROUPS[episode]]
        baseline = (
            (sum(own) - reward) / (len(own) - 1)
            if settings.advantage == "leave-one-out"
            else sum(own) / len(own)
        )
        advantages.append(
            (reward - baseline) / (torch.tensor(own).std().item() if settings.divide_by_std else 1)
        )
    if settings.advantage == "reinforce++":
        tokens = torch.tensor(
            [
                each
                for each, episode in zip(advantages, traces, strict=True)
                for _ in range(episode[0].action_tokens)
            ]
        )
        advantages = [((each - tokens.mean()) / tokens.std(correction=0)).item() for each in advantages]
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
        columns += [action_logprobs(each, trace, TEMPERATURE).detach() for each in (proximal, reference)]
        columns.append(output.hidden_states[-1][0, :-1][acted[1:]])
        sizes = segment_sizes(trace, settings.segment_tokens)
        share = 1 / len(sizes) if settings.divide_by_segments else 1
        examples += [
            (*parts, advantage * share, reward)
            for parts in zip(*(each.split(sizes) for each in columns), strict=True)
        ]
    ranked = sorted((x * x for pi, mu, *_, A, _ in examples for x in (pi - mu).tolist() if x * A > 0))
    while ranked and sum(ranked) / len(ranked) > settings.m2po_limit:
        ranked.pop()
    total = 0
    for pi, mu, entropy, prox, ref, hidden, A, reward in examples:
        value_loss = 0
        if critic is not None:
            value = hidden[0] @ critic[0]
            A, value_loss = reward - value.item(), 0.5 * (value - reward).square()
        centre, weight = mu, torch.ones(len(mu))
        if settings.objective in ("decoupled", "ewma") or settings.correction in ("truncate", "mask"):
            centre, weight = prox, (prox - mu).exp()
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
        kl = (ref - pi).exp() - 1 - (ref - pi)
        losses = value_loss + settings.kl_weight * kl - weight * gain - settings.entropy_bonus * entropy
        tokens = sum(len(each[0]) for each in examples)
        divisors = {"token": tokens, "sequence": len(pi) * len(examples), "constant": 7 * len(examples)}
        total = total + losses.sum() / divisors[settings.normalizer]
    return total


COMBINATIONS = [
    *({"name": name} for name in PRESETS if name != "ppo"),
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
@pytest.mark.parametrize("algorithm", COMBINATIONS, ids=lambda each: " ".join(map(str, each.values())))
def test_the_gradient_equals_a_plain_reference_under_every_split(model, algorithm, budget, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 5 * 259)
    algorithm = algorithm | (
        {"normalizer_tokens": 7} if AlgorithmSettings(**algorithm).normalizer == "constant" else {}
    )
    traces, settings = branching_traces(), AlgorithmSettings(**algorithm)
    start = nearly_on_policy(model, traces, TEMPERATURE)
    trainer, plain = make_trainer(model, algorithm), copy.deepcopy(start)
    trainer.average = MovingAverage(trainer.policy.trainable)
    for each in (trainer.policy.model, plain):  # so that the average and the reference are other policies
        nudge(each.parameters(), 1)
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
    traces, settings = branching_traces(), AlgorithmSettings(name=name)
    start, updates = nearly_on_policy(model, traces, TEMPERATURE), [cut_micro_batches(traces, range(8), 4096)]
    once, twice = (make_trainer(model, {"name": name}, lr=1e-3) for _ in range(2))
    once.step(make_record(traces, REWARDS, GROUPS, temperature=TEMPERATURE), traces)
    plain, proximal = plain_model(model), copy.deepcopy(start)
    plain.load_state_dict(once.policy.model.state_dict())
    for average, moved in (
        zip(proximal.parameters(), plain.parameters(), strict=True) if name == "ppo-ewma" else ()
    ):
        average.data = (moved.data + 0.889 * average.data) / 1.889
    plain_loss(settings, traces, plain, proximal, start).backward()
    record = make_record(
        traces, REWARDS, GROUPS, temperature=TEMPERATURE, updates=updates * 2, minibatches=[[*range(8)]] * 2
    )
    result, gradients = step_with_gradients(twice, record, traces)
    assert result.metrics["clip_fraction"] > 0.05
    assert_same_gradients(gradients, plain, atol=1e-5)


def test_the_average_is_checkpointed_with_its_weight(model, tmp_path):
    traces, algorithm = branching_traces(), {"name": "ppo-ewma", "advantage": "gae"}
    nearly_on_policy(model, traces, 1.0)
    first, second, record = (
        *(make_trainer(model, algorithm, lr=1e-3) for _ in range(2)),
        make_record(traces, REWARDS, GROUPS),
    )
    first.step(record, traces)
    first.copy_state().write(tmp_path)
    second.restore(tmp_path)
    for trainer in (first, second) * 2:
        trainer.step(record, traces)
    assert all(map(torch.equal, first.average.values.values(), second.average.values.values()))
    assert all(map(torch.equal, first.policy.model.parameters(), second.policy.model.parameters()))


def test_a_critic_warms_up_alone_and_its_head_can_start_another_run(model, tmp_path):
    traces, algorithm = branching_traces(), {"name": "ppo", "critic_warmup_steps": 1}
    trainer, before = make_trainer(model, algorithm, lr=0.01, weight_decay=0.1), plain_model(model)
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
    (file := tmp_path / "own.py").write_text(OWN)
    traces, plain = branching_traces(), plain_model(model)
    best = [
        action_logprobs(plain, each[0]) for each, reward in zip(traces, REWARDS, strict=True) if reward == 1
    ]
    (-torch.cat(best).sum() / sum(each[0].action_tokens for each in traces)).backward()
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


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("name=gspo advantage=gae", "one advantage for a sequence"),
        ("name=gspo correction=m2po", "drops single tokens"),
        ("name=ppo segment_tokens=9", "compacted PPO"),
        ("advantage=segment-value", "needs segments"),
        ("name=cispo clip_high=0.28", 'only for objective "clipped" or "decoupled" or "ewma" or "gspo"'),
        ("name=ppo divide_by_std=true", "no effect"),
        ("critic_warmup_steps=5", "only for a critic"),
        ("correction_level=sequence", "only for corrections"),
        ("reference=some/model", "kl_weight"),
        ("divide_by_segments=true", "segment_tokens"),
        ("objective=gsp", "Did you mean 'gspo'"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused_with_the_reason(overrides, reason):
    with pytest.raises(fw.InputError, match=reason):
        load_recipe("vault-grpo", [f"algorithm.{each}" for each in overrides.split()])


@pytest.mark.parametrize("recipe", [path.stem for path in BUILT_IN.glob("*.toml")])
def test_the_name_switches_any_recipe_to_any_preset(recipe):
    for name in PRESETS.keys() - {load_recipe(recipe).algorithm.name}:
        assert load_recipe(recipe, [f"algorithm.name={name}"]).algorithm == AlgorithmSettings(name=name)


def test_tied_groups_get_a_pass_whenever_they_have_a_gradient():
    def trained(rewards, *overrides):
        record = planned_step(branching_traces(), rewards, *overrides)
        return len({episode for names in record.updates[0] for episode, _ in names})

    half = [1.0] * 5 + [0.0] * 3
    assert [
        trained(half, f"algorithm.{each}") for each in ("name=rloo", "name=reinforce++", "entropy_bonus=0.1")
    ] == [4, 8, 8]
    assert trained([1.0] * 8, "algorithm.name=reinforce++") == 0


@pytest.mark.parametrize(
    "arm", ["full-grpo", "compacted-grpo", "segment-grpo", "compacted-ppo", "vanilla-ppo"]
)
def test_the_published_recipes_hold_the_published_settings(arm):
    recipe = load_recipe(f"qwen3-{arm}")
    (source,), (evaluation,) = recipe.source, recipe.eval
    assert recipe.model.name == "Qwen/Qwen3-4B-Instruct-2507" and source.options["depths"] == [3, 5]
    assert (recipe.run.steps, recipe.trainer.batch_size, recipe.rollout.group_size, recipe.trainer.lr) == (
        150,
        64,
        8,
        1e-6,
    )
    assert (source.max_turns, source.max_episode_tokens, source.max_turn_tokens) == (24, 32768, 4096)
    assert (
        recipe.rollout.temperature,
        recipe.schedule.max_staleness,
        evaluation.every,
        evaluation.temperature,
    ) == (0.7, 8, 10, 0)
    assert (recipe.trainer.workers, recipe.engine.workers) == (2, 2)
    assert recipe.algorithm.has_critic == arm.endswith("ppo")
    assert recipe.algorithm.segment_tokens == (None if arm in ("full-grpo", "vanilla-ppo") else 384)
    assert recipe.algorithm.divide_by_segments == (arm == "segment-grpo")
    assert "has not been run" in (BUILT_IN / f"qwen3-{arm}.toml").read_text()
