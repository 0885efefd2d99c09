"""Models whose sequences can't be packed, against plain transformers."""

import random

import pytest
import torch

from freewheel.errors import InputError
from freewheel.model.folder import find_model
from freewheel.model.policy import Policy
from freewheel.trainer.plan import partition_micro_batches

from support.families import PLAIN, save_family
from support.models import (
    CPU,
    Bench,
    assert_packed_gradients_are_plain,
    branching_traces,
    make_record,
    make_trainer,
    plain_logprobs,
    plain_model,
    random_tokens,
    save_model,
    worst_gap,
)

TRACES = branching_traces()[2:6]
PROMPTS = [random_tokens(30, 0) + random_tokens(count, count) for count in (1, 5, 5)] + [random_tokens(1, 9)]


@pytest.fixture(scope="module")
def bloom(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("bloom"), "bloom", **PLAIN["bloom"])


@pytest.mark.parametrize("kind", PLAIN)
def test_the_engine_and_the_trainer_match_transformers(tmp_path, kind):
    folder = find_model(str(save_model(tmp_path, kind, **PLAIN[kind])))
    bench = Bench(folder)
    assert bench.policy.plain.can_decode == (kind != "rwkv")  # whose state is no `Cache`
    assert worst_gap(plain_model(folder), PROMPTS, bench.generate(PROMPTS, 4)) < 1e-4
    assert_packed_gradients_are_plain(folder, 16, 1e-4, TRACES, activation_checkpointing=kind == "jamba")


def test_rwkv_keeps_its_weights_which_transformers_would_rescale_in_place(tmp_path):
    folder = save_model(tmp_path, "rwkv", rescale_every=1)
    policy = Policy(folder, CPU, torch.float32)
    assert all(map(torch.equal, policy.model.parameters(), plain_model(folder).parameters()))


def test_the_trainer_names_the_plain_path_and_counts_every_sequences_tokens(bloom):
    trainer = make_trainer(bloom)
    assert trainer.notices == {
        "plain_path": "BloomForCausalLM trains by the plain path, which shares no prefixes: "
        "none of its layers uses transformers' attention interface."
    }
    result = trainer.step(make_record(TRACES, [0.0] * len(TRACES)), TRACES)
    assert result.packed_tokens == sum(len(trace.tokens) - 1 for (trace,) in TRACES)


def test_a_group_is_prefilled_once_and_then_decodes_as_one_batch(bloom):
    bench = Bench(bloom, guess_tokens=0)
    completions = bench.generate([PROMPTS[0]] * 3, 4)
    assert len({completion.tokens[0] for completion in completions}) == 3
    assert bench.computed == [31, 3, 3, 3]


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_requests_and_syncs_is_right_in_a_cache_too_small_for_it(bloom, seed):
    chance = random.Random(seed)
    bench = Bench(bloom, capacity=120, prefill_tokens=chance.choice([7, 2048]))
    prompts = {}
    for _ in range(14):
        earlier = [[*prompts[ticket], *done.tokens] for ticket, done in bench.done.items()]
        earlier += prompts.values()
        prompt = chance.choice(earlier)[: chance.choice([5, 60])] if earlier else []
        prompt += random_tokens(chance.choice([0, 1, 12]) if prompt else 30, chance.random())
        prompts[bench.submit(prompt, chance.randint(1, 8), chance.choice([0.0, 1.0]))] = prompt
        for _ in range(chance.choice([0, 1, 4])):
            bench.engine.step()
        if chance.random() < 0.2:
            bench.engine.drop_cache()
    bench.drain()
    sampled = [ticket for ticket in prompts if bench.done[ticket].tokens]
    assert worst_gap(plain_model(bloom), map(prompts.get, sampled), map(bench.done.get, sampled)) < 1e-4


def test_a_cache_is_not_continued_once_its_slots_hold_other_tokens(bloom):
    bench = Bench(bloom)
    bench.generate([random_tokens(8, 0)], 1)
    bench.engine.drop_cache()
    prompts = [random_tokens(8, 1), [*random_tokens(8, 1), 7]]
    assert worst_gap(plain_model(bloom), prompts, bench.generate(prompts, 2)) < 1e-4


def test_a_model_that_was_packed_can_be_given_its_own_layers_back(tmp_path):
    folder = save_family(tmp_path, "qwen3_5_text")
    trainer = make_trainer(folder)
    trainer.policy.use_plain_path("it was asked to")
    (trace,) = TRACES[1]
    expected = plain_logprobs(plain_model(folder), trace.tokens)[-7:]
    assert trainer.score(trace, 1.0) == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_model_that_reads_later_tokens_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"BertLMHeadModel.*depend on later tokens"):
        Policy(find_model(str(save_model(tmp_path, "bert", is_decoder=False))), CPU, torch.float32)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["bloom", "jamba"])
def test_ranks_with_uneven_numbers_of_sequences_give_the_single_process_gradient(harness, tmp_path, kind):
    folder = save_model(tmp_path, kind, **PLAIN[kind])
    traces = TRACES[:3]
    norms = []
    for ranks in (1, 2):
        updates = [partition_micro_batches(traces, [0, 1, 2], [0, 0, 1], 4096, ranks)]
        record = make_record(traces, [0.0] * 3, updates=updates)
        norms.append(harness.step(harness.start_trainer(folder, ranks), record, traces).metrics["grad_norm"])
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)
