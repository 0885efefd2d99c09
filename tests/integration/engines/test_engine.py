"""The embedded engine, in this process, against plain transformers."""

import asyncio
import math
import random
from collections import Counter
from contextlib import closing
from itertools import pairwise

import pytest
import torch
from pytest import approx

from freewheel.config.sections.workers import EngineSettings
from freewheel.engines.embedded.budget import cache_capacity
from freewheel.engines.protocol import Request
from freewheel.errors import InputError, RunError
from freewheel.model.folder import find_model
from freewheel.model.policy import Policy
from freewheel.records import Snapshot
from freewheel.weight_sync.flat_file import FlatFiles
from freewheel.weight_sync.snapshot_pool import SnapshotPool
from freewheel.workers.placement import WorkerPlacement
from freewheel.workers.services.engine import EngineService
from freewheel.workers.specs import EngineSpec

from support.models import (
    CPU,
    Bench,
    branching_traces,
    make_record,
    make_trainer,
    plain_logprobs,
    plain_model,
    random_tokens,
    save_model,
    trace_of,
    worst_gap,
)

SHARED = random_tokens(30, 0)
PROMPTS = [SHARED + random_tokens(count, count) for count in (1, 5, 5, 40)] + [random_tokens(1, 9)]


def test_logprobs_equal_plain_transformers_and_the_trainers(each_model):
    completions = Bench(each_model, prefill_tokens=16).generate(PROMPTS, 12, temperature=0.7)
    assert worst_gap(plain_model(each_model), PROMPTS, completions, 0.7) < 1e-4

    traces = [
        [trace_of(prompt, completion.tokens)] for prompt, completion in zip(PROMPTS, completions, strict=True)
    ]
    trainer = make_trainer(each_model)
    pack = trainer.pack([(episode, 0) for episode in range(len(traces))], traces)
    for (episode, _), logprobs in pack.by_sequence(trainer.predict(pack, 0.7).logprobs_A).items():
        assert logprobs.tolist() == approx(completions[episode].logprobs, abs=1e-4)


def test_greedy_decoding_equals_generate(each_model):
    plain = plain_model(each_model)
    for prompt, completion in zip(PROMPTS, Bench(each_model).generate(PROMPTS, 8, 0, stop=[2]), strict=True):
        expected = plain.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, len(prompt) :]
        assert completion.tokens == expected.tolist()


def fix_logits(policy, logits):
    fixed = torch.full((policy.vocabulary_size,), -1e4)
    fixed[: len(logits)] = torch.tensor(logits)
    policy.model.lm_head.register_forward_hook(lambda _, __, output: output * 0 + fixed)


def test_logprobs_are_taken_after_temperature_in_engine_and_trainer(model):
    bench = Bench(model)
    trainer = make_trainer(model)
    fix_logits(bench.policy, [2, 1, 0])
    fix_logits(trainer.policy, [2, 1, 0])
    completions = bench.generate([[5]] * 4000, 1, temperature=0.5)
    likeliest = next(completion for completion in completions if completion.tokens == [0])
    assert likeliest.logprobs[0] == approx(-0.1429, abs=1e-4)
    counts = Counter(completion.tokens[0] for completion in completions)
    assert [counts[token] / 4000 for token in range(3)] == approx([0.8668, 0.1173, 0.0159], abs=0.015)
    assert counts.keys() == {0, 1, 2}
    pack = trainer.pack([(0, 0)], [[trace_of([5], [0])]])
    assert trainer.predict(pack, 0.5).logprobs_A.item() == approx(-0.1429, abs=1e-4)


def pair_counts(completions):
    counts = Counter()
    for completion in completions:
        counts.update(pairwise(completion.tokens))
    return counts


@pytest.mark.parametrize("capacity", [4096, 70])
def test_draft_tokens_save_steps_and_change_no_probability(model, capacity):
    """With these seeds they save 31% of the steps, and 21% in the small cache, where few slots are free."""
    prompts = [[0, 1, 2, 0, 0, 1, 0, 0, 0, 0, 2, 0, 0, 5 + index % 50] for index in range(120)]
    bias = torch.tensor([2.0, 1.0, 0.0] + [-1e4] * 256)

    def run(guess_tokens):
        bench = Bench(model, capacity, guess_tokens=guess_tokens, max_running=4)
        steps = []

        def count_and_bias(module, inputs, logits):
            steps.append(1)
            return logits + bias

        bench.policy.model.lm_head.register_forward_hook(count_and_bias)
        return bench.generate(prompts, 24), len(steps)

    drafted, steps = run(64)
    plain, plain_steps = run(0)
    assert steps < 0.8 * plain_steps
    assert {len(completion.tokens) for completion in drafted} == {24}
    reference = plain_model(model)
    reference.lm_head.register_forward_hook(lambda _, __, logits: logits + bias)
    assert worst_gap(reference, prompts, drafted) < 1e-4
    pairs = pair_counts(drafted)
    plain_pairs = pair_counts(plain)
    assert all(abs(pairs[pair] - plain_pairs[pair]) / pairs.total() < 0.05 for pair in pairs)


def test_draws_follow_the_probabilities_across_the_whole_vocabulary(model):
    bench = Bench(model)
    wanted = {3: 0.1, 127: 0.2, 128: 0.3, 200: 0.15, 258: 0.25}
    fix_logits(bench.policy, [math.log(wanted.get(token, 1e-30)) for token in range(259)])
    counts = Counter(completion.tokens[0] for completion in bench.generate([[5]] * 4000, 1))
    assert {token: count / 4000 for token, count in counts.items()} == approx(wanted, abs=0.025)


def test_a_stop_token_ends_a_request_and_is_returned(model):
    bench = Bench(model)
    fix_logits(bench.policy, [0, 50])
    (stopped,) = bench.generate([[5]], 4, stop=[1])
    (ran_out,) = bench.generate([[5]], 4)
    assert (stopped.tokens, stopped.finish) == ([1], "stop")
    assert (ran_out.tokens, ran_out.finish) == ([1] * 4, "length")


def test_logits_that_are_not_finite_are_an_error(model):
    bench = Bench(model)
    fix_logits(bench.policy, [float("nan")])
    with pytest.raises(RunError, match="not finite"):
        bench.generate([[5]], 1)


def test_a_later_turn_prefills_only_its_new_tokens(model):
    bench = Bench(model)
    (first,) = bench.generate([SHARED], 6)
    bench.computed.clear()
    prompt = SHARED + first.tokens + random_tokens(9, 1)
    (second,) = bench.generate([prompt], 3)
    assert bench.computed == [1 + 9, 1, 1]  # the last sampled token had not been read yet
    assert (first.prefilled, second.prefilled) == (30, 10)
    assert worst_gap(plain_model(model), [prompt], [second]) < 1e-4


def test_equal_prefixes_are_computed_once_while_prefilling_and_decoding(model):
    bench = Bench(model)
    bench.generate([[*SHARED, 7]] * 4 + [[*SHARED, 8]] * 4, 3, temperature=0)
    assert bench.computed == [30 + 2, 2, 2]


def test_a_request_joins_and_leaves_while_others_run(model):
    bench = Bench(model)
    long = bench.submit(SHARED, 20)
    bench.engine.step()
    short = bench.submit(PROMPTS[-1], 2)
    bench.engine.step()
    bench.engine.step()
    assert short in bench.done and long not in bench.done
    bench.engine.abort(long)
    assert (len(bench.done[long].tokens), bench.done[long].finish) == (3, "abort")


@pytest.mark.parametrize("seed", range(6))
def test_results_stay_exact_when_the_cache_is_too_small(model, seed):
    rng = random.Random(seed)
    bench = Bench(
        model, capacity=rng.choice([70, 100, 200]), prefill_tokens=rng.choice([8, 64]), max_running=6
    )
    prompts = []
    request_ids = []
    for number in range(25):
        prompts.append(SHARED[: rng.choice([0, 10, 30])] + random_tokens(rng.randint(1, 9), number % 9))
        request_ids.append(bench.submit(prompts[-1], 30))
        for _ in range(rng.randint(0, 12)):
            bench.engine.step()
    bench.drain()
    completions = [bench.done[request_id] for request_id in request_ids]
    assert all(len(completion.tokens) == 30 for completion in completions)
    assert worst_gap(plain_model(model), prompts, completions) < 1e-4


def test_the_least_recently_used_prefix_is_evicted(model):
    bench = Bench(model, capacity=100)
    old, recent, new = (random_tokens(40, seed) for seed in (1, 2, 3))
    for prompt in (recent, old, recent, new):
        bench.generate([prompt], 1)
    assert bench.generate([recent], 1)[0].prefilled == 0
    assert bench.generate([old], 1)[0].prefilled > 0


def test_the_cache_keeps_to_its_budget(model):
    policy = Policy(model, CPU, torch.float32)
    token_bytes = (2 * 2 * 2 * 16 + 64) * 4  # layers x (key, value) x heads x size, and a hidden state
    assert cache_capacity(policy, torch.float32, 1 / 1024, 1, 100, "engine") == 2**20 // token_bytes
    with pytest.raises(InputError, match=r"engine.cache_gb .* holds 1365 tokens.* 2000"):
        cache_capacity(policy, torch.float32, 1 / 1024, 1, 2000, "engine")


async def submitted(call):
    """Returns the call's task once the service has taken its request."""
    task = asyncio.ensure_future(call)
    await asyncio.sleep(0)
    return task


async def answered(service, call):
    task = await submitted(call)
    while service.busy:
        service.work()
    return await task


def test_after_a_sync_an_engine_equals_a_fresh_one_and_the_trainer(each_model, tmp_path):
    place = WorkerPlacement("cpu", "float32", 1)
    service = EngineService(each_model, place, EngineSpec(EngineSettings(), 100, 0))
    greedy = Request(SHARED, 6, 0.0, frozenset())
    trainer = make_trainer(each_model, lr=0.01)
    traces = branching_traces()
    trainer.step(make_record(traces, [0.0] * 8), traces)
    trainer.policy.save(tmp_path)
    (fresh,) = Bench(tmp_path).generate([SHARED], 6, 0.0)

    async def main(path):
        before = await answered(service, service.generate(0, greedy))
        running = await submitted(service.generate(1, Request(SHARED, 10, 0.0, frozenset())))
        service.work()
        await service.load(Snapshot(1, path, 1))
        interrupted = await running
        assert (interrupted.finish, interrupted.versions) == ("abort", [0])

        after = await answered(service, service.generate(0, greedy))
        assert (after.tokens, after.versions) == (fresh.tokens, [1] * 6)
        assert after.logprobs == approx(fresh.logprobs, abs=1e-5)
        assert after.logprobs != before.logprobs

        scores = await answered(service, service.score(2, SHARED, 5, 0.5))
        expected = plain_logprobs(plain_model(tmp_path), SHARED, 0.5)[-5:]
        assert scores == approx(expected.tolist(), abs=1e-4)

        await service.load(Snapshot(2, path, revision=1))
        unchanged = await answered(service, service.generate(0, greedy))
        assert (unchanged.prefilled, unchanged.versions) == (0, [2] * 6)

    with closing(SnapshotPool(tmp_path / "weights")) as pool:
        path = pool.unused_path("memory")
        FlatFiles(trainer.policy, torch.float32).write(path, 1)
        asyncio.run(main(path))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2", {}),
        (
            "llama",
            {"intermediate_size": 2048, "mlp_bias": True, "initializer_range": 0.05},
        ),  # wide enough for oneDNN
        ("gpt2", {}),
        ("granite", {"logits_scaling": 4.0}),
        ("mistral", {"sliding_window": None}),
    ],
)
def test_other_models_with_standard_attention_work(tmp_path, kind, settings):
    folder = find_model(str(save_model(tmp_path, kind, **settings)))
    assert worst_gap(plain_model(folder), PROMPTS, Bench(folder).generate(PROMPTS, 4)) < 1e-4
