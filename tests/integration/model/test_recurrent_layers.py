"""Layers with a state: none leaks between sequences, and a shared prefix's is computed once."""

import random

import pytest

from freewheel.engines.embedded import state_cache
from freewheel.trainer.plan import partition_micro_batches

from support.families import save_family
from support.models import (
    Bench,
    assert_packed_gradients_are_plain,
    make_record,
    plain_model,
    random_tokens,
    random_trees,
    worst_gap,
)


@pytest.fixture(scope="module", params=["qwen3_5_text", "granitemoehybrid"])
def hybrid(request, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("hybrid"), request.param)


@pytest.mark.parametrize("seed", range(5))
def test_states_carry_gradients_to_held_prefixes(hybrid, seed):
    budget = [1, 10, 30, 64, 4096][seed]
    assert_packed_gradients_are_plain(
        hybrid, budget, 2e-4, random_trees(seed), activation_checkpointing=seed % 2 == 1
    )


def test_a_later_turn_and_a_known_branch_point_prefill_only_their_new_tokens(hybrid):
    bench = Bench(hybrid)
    plain = plain_model(hybrid)
    system = random_tokens(50, 0)
    prompts = [system + random_tokens(10, seed) for seed in range(1, 4)]
    (first,) = bench.generate(prompts[:1], 8)
    prompts.insert(1, [*prompts[0], *first.tokens, *random_tokens(5, 9)])
    completions = [first] + [bench.generate([prompt], 8)[0] for prompt in prompts[1:]]
    # The second task has to find the state where it leaves the first. The third starts from that state.
    assert [completion.prefilled for completion in completions] == [60, 1 + 5, 60, 10]
    assert worst_gap(plain, prompts, completions) < 1e-4


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_requests_is_right_in_caches_too_small_for_it(hybrid, seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(state_cache, "MAX_STATES", chance.choice([8, 20]))
    bench = Bench(hybrid, capacity=chance.choice([150, 4096]), prefill_tokens=chance.choice([7, 2048]))
    prompts = {}
    for _ in range(14):
        earlier = [[*prompts[ticket], *done.tokens] for ticket, done in bench.done.items()] + [
            *prompts.values()
        ]
        prompt = chance.choice(earlier)[: chance.choice([20, 100])] if earlier else []
        prompt += random_tokens(chance.choice([0, 1, 12]) if prompt else 30, chance.random())
        prompts[bench.submit(prompt, chance.randint(1, 8), chance.choice([0.0, 1.0]))] = prompt
        for _ in range(chance.choice([0, 1, 6])):
            bench.engine.step()
    bench.drain()
    assert worst_gap(plain_model(hybrid), prompts.values(), map(bench.done.get, prompts)) < 1e-4


def test_new_weights_drop_the_states(hybrid):
    bench = Bench(hybrid)
    plain = plain_model(hybrid)
    prompt = random_tokens(20, 0)
    bench.generate([prompt], 2)
    for module in (bench.policy.model, plain):
        module.get_input_embeddings().weight.data.neg_()
    bench.engine.drop_cache()
    assert worst_gap(plain, [prompt], bench.generate([prompt], 4)) < 1e-4


def test_ranks_give_the_single_process_gradient(harness, tmp_path):
    folder = save_family(tmp_path / "model", "qwen3_5_text")
    traces = random_trees(1)
    episodes = list(range(len(traces)))
    norms = []
    for ranks in (1, 2):
        trainer = harness.start_trainer(folder, ranks, None, {"micro_batch_tokens": 30})
        updates = [partition_micro_batches(traces, episodes, episodes, 30, ranks)]
        record = make_record(traces, [0.0] * len(traces), updates=updates)
        norms.append(harness.step(trainer, record, traces).metrics["grad_norm"])
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)
