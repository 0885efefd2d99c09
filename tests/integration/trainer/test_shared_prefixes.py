"""A prefix is computed once even when its tree spans many micro-batches."""

import random

import pytest
import torch

from freewheel.model.stored import map_tensors
from freewheel.trainer.plan import partition_micro_batches
from freewheel.trainer.prefixes import model_input

from support.models import (
    assert_packed_gradients_are_plain,
    make_record,
    make_trainer,
    random_tokens,
    random_trees,
    step_with_gradients,
    trace_of,
)
from support.traces import flattened, random_tree


def distinct_tokens(traces):
    inputs = [model_input(episode[0]).tobytes() for episode in traces]
    return len({tokens[:end] for tokens in inputs for end in range(4, len(tokens) + 1, 4)})


@pytest.mark.parametrize("seed", range(10))
def test_any_tree_under_any_budget_gives_the_gradient_of_one_sequence_at_a_time(each_model, seed):
    budget = random.Random(seed).choice([1, 10, 30, 64])
    traces = random_trees(seed)
    assert_packed_gradients_are_plain(
        each_model, budget, 1e-4, traces, activation_checkpointing=seed % 3 == 0
    )


@pytest.mark.parametrize(
    ("algorithm", "budget"), [({"name": "grpo", "kl_weight": 0.1}, 30), ({"name": "ppo"}, 10)], ids=str
)
def test_traces_that_inherit_tokens_give_the_gradient_of_whole_ones(model, algorithm, budget):
    rng = random.Random(budget)
    trees = [random_tree(rng, 8, [3, 4, 5]) for _ in range(3)]
    whole = [[*map(flattened, tree)] for tree in trees]

    def gradients(traces, budget):
        trainer = make_trainer(model, algorithm, micro_batch_tokens=budget)
        return step_with_gradients(trainer, make_record(traces, [0.0, 1.0, 0.25], budget=budget), traces)[1]

    found = gradients(trees, budget)
    expected = gradients(whole, 4096)
    assert any(gradient.norm() for gradient in expected.values())
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= 1e-4 * gradient.norm(), name


def long_prompt_traces():
    prompt = random_tokens(400, 0)
    questions = [random_tokens(20, 100 + group) for group in range(4)]
    return [[trace_of(prompt + questions[index // 4], random_tokens(30, index + 1))] for index in range(16)]


@pytest.mark.parametrize("algorithm", [{"name": "grpo", "kl_weight": 0.1}, {"name": "ppo-ewma"}])
def test_a_prompt_longer_than_the_budget_is_computed_once_in_every_kind_of_pass(model, algorithm):
    traces = long_prompt_traces()
    computed = {True: 0, False: 0}
    trainer = make_trainer(model, algorithm, micro_batch_tokens=100)

    def count(module, inputs):
        computed[torch.is_grad_enabled()] += inputs[0].numel()

    for policy in {trainer.policy, trainer._reference} - {None}:
        policy.model.get_input_embeddings().register_forward_pre_hook(count)
    record = make_record(traces, [0.0, 1.0] * 8, budget=100)
    result, _ = step_with_gradients(trainer, record, traces)
    assert len(record.updates[0]) > 5
    assert distinct_tokens(traces) <= result.packed_tokens <= 1.02 * distinct_tokens(traces)
    assert computed == {True: result.packed_tokens, False: result.packed_tokens}


@pytest.mark.parametrize(
    ("kind", "ranks", "algorithm", "settings"),
    [
        ("llama", 3, {"name": "ppo", "kl_weight": 0.1}, {}),
        ("qwen3", 2, {"name": "ppo-ewma"}, {"activation_checkpointing": True}),
    ],
)
def test_ranks_that_hold_different_prefixes_give_the_single_process_gradient(
    harness, model_folders, tmp_path, kind, ranks, algorithm, settings
):
    traces = random_trees(1) + long_prompt_traces()[:6]
    episodes = list(range(len(traces)))
    groups = [index // 6 for index in episodes]
    rewards = [index % 2 for index in episodes]
    gradients = []
    tokens = []
    for count, budget in ((1, 4096), (ranks, 40)):
        own = {"max_grad_norm": 1e9, "beta1": 0.0, "micro_batch_tokens": budget}
        trainer = harness.start_trainer(model_folders[kind], count, algorithm, settings | own)
        updates = [partition_micro_batches(traces, episodes, groups, budget, count)]
        tokens.append(
            harness.step(trainer, make_record(traces, rewards, groups, updates=updates), traces).packed_tokens
        )
        state = map_tensors(harness.checkpoint(trainer, tmp_path / str(count)), "optimizer.safetensors")
        gradients.append({name: tensor for name, tensor in state.items() if name.endswith("exp_avg")})
    assert tokens[1] <= ranks * tokens[0] and gradients[0].keys() == gradients[1].keys()
    for name, expected in gradients[0].items():
        assert (gradients[1][name] - expected).norm() <= 1e-4 * expected.norm() > 0, name
