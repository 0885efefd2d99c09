"""What an engine records so that the trainer can repeat it: sampling supports, and a mixture's routes."""

import asyncio
from array import array
from contextlib import closing

import pytest
import torch
from pytest import approx

from freewheel.engines.protocol import Request
from freewheel.engines.router import Router
from freewheel.model import head
from freewheel.store.blobs import pack_traces, unpack_traces
from freewheel.store.database import Database
from freewheel.store.ledger import Ledger
from freewheel.trainer.packing import Pack

from support.families import MIXTURES
from support.models import (
    CPU,
    Bench,
    action_logprobs,
    assert_packed_gradients_are_plain,
    make_record,
    make_trainer,
    plain_model,
    random_tokens,
    save_model,
    step_with_gradients,
)
from support.runs import RunFiles, freewheel, write_recipe
from support.training import assert_same_gradients

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def sampled_traces(bench, prompts, **request):
    for ticket, prompt in enumerate(prompts):
        bench.engine.submit(
            ticket,
            Request(prompt, 6, 0.7, frozenset(), **request),
            lambda done, ticket=ticket: bench.done.update({ticket: done}),
        )
    bench.drain()
    traces = [[bench.done[ticket].as_trace(prompt)] for ticket, prompt in enumerate(prompts)]
    return [unpack_traces(pack_traces(episode)) for episode in traces]


def test_the_trainer_renormalises_over_the_samplers_support_gradient_and_all(model, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 5 * 259)
    prompts = [random_tokens(9, 0)] * 3 + [[5, 6, 7] * 4]
    traces = sampled_traces(Bench(model), prompts, top_k=40, top_p=0.8)
    plain = plain_model(model)
    logprobs = []
    for (trace,) in traces:
        logits = plain(torch.tensor([list(trace.tokens)])).logits[0, -7:-1] / 0.7
        supports = torch.tensor(list(trace.supports)).split(list(trace.support_sizes))
        for row, support, token, recorded in zip(
            logits, supports, trace.tokens[-6:], trace.logprobs[-6:], strict=True
        ):
            shares = row.topk(40).values.softmax(-1).cumsum(0)
            assert support.tolist() == row.topk(int((shares < 0.8).sum()) + 1).indices.tolist()
            logprobs.append(row[token] - row[support].logsumexp(0))
            assert logprobs[-1].item() == approx(recorded, abs=1e-4)
    (-torch.stack(logprobs).mean()).backward()
    assert_same_gradients(
        step_with_gradients(make_trainer(model), make_record(traces, [0.0] * 4, temperature=0.7), traces)[1],
        plain,
        atol=1e-5,
    )


@pytest.mark.parametrize("budget", [4096, 1])
def test_score_centering_subtracts_what_the_sampler_expected_where_it_recorded_that(model, budget):
    bench = Bench(model)
    traces = sampled_traces(
        bench, [random_tokens(9, 0)] * 2, top_k=40, top_p=0.8, wants_support_logprobs=True
    )
    traces += sampled_traces(bench, [[5, 6, 7] * 4], top_k=40)
    traces += sampled_traces(bench, [[7, 6, 5] * 4])
    algorithm = {
        "name": "rloo",
        "normalizer": "token",
        "objective": "score-centering",
        "correction": "truncate",
    }
    trainer = make_trainer(model, algorithm | {"correction_high": 1.05})
    sampler = plain_model(model)
    plain = plain_model(model)
    for policy in (plain, trainer.policy.model):
        torch.manual_seed(0)
        for parameter in policy.parameters():
            parameter.data += 0.003 * torch.randn_like(parameter)
    rewards = [1.0, 0.0, 1.0, 0.0]
    gains = []
    for index, (trace,) in enumerate(traces):
        tokens = torch.tensor([list(trace.tokens)])
        supports = torch.tensor(list(trace.supports)).split(list(trace.support_sizes)) if index < 3 else None
        for position in range(6):
            support = supports[position] if supports else torch.arange(259)
            pi, mu = (
                (policy(tokens).logits[0, position - 7, support] / 0.7).log_softmax(0)
                for policy in (plain, sampler)
            )
            scores = (pi - mu).exp().clamp(max=1.05).detach() * pi
            expected = mu.detach().exp() @ scores if index < 2 else 0
            advantage = (rewards[index] - 0.5) * 4 / 3
            gains.append(advantage * (scores[support == trace.tokens[position - 6]][0] - expected))
    (-torch.stack(gains).mean()).backward()
    result, gradients = step_with_gradients(
        trainer, make_record(traces, rewards, [0] * 4, budget, 0.7), traces
    )
    assert_same_gradients(gradients, plain, atol=1e-5)
    assert 0 < result.metrics["clip_fraction"] < 1


@pytest.mark.parametrize("cap", [None, 1.05])
def test_score_centering_models_the_tail_of_a_sampler_that_draws_from_all_tokens(model, cap):
    prompts = [random_tokens(9, 0), [5, 6, 7] * 4]
    traces = sampled_traces(Bench(model), prompts, candidates=20, wants_support_logprobs=True)
    algorithm = {"name": "dr-grpo", "normalizer": "token", "objective": "score-centering"}
    trainer = make_trainer(
        model, algorithm | ({"correction": "truncate", "correction_high": cap} if cap else {})
    )
    sampler = plain_model(model).requires_grad_(False)
    plain = plain_model(model)
    for policy in (plain, trainer.policy.model):
        torch.manual_seed(0)
        for parameter in policy.parameters():
            parameter.data += 0.003 * torch.randn_like(parameter)

    def weight(ratio):
        return ratio.clamp(max=cap) if cap else torch.ones_like(ratio)

    gains = []
    drawn_from_tail = 0
    for advantage, (trace,) in zip([0.5, -0.5], traces, strict=True):
        tokens = torch.tensor([list(trace.tokens)])
        for position, token in enumerate(trace.tokens[-6:]):
            log_pi = (plain(tokens).logits[0, position - 7] / 0.7).log_softmax(0)
            pi = log_pi.detach().exp()
            mu = (sampler(tokens).logits[0, position - 7] / 0.7).softmax(0)
            top = mu.topk(20).indices
            drawn_from_tail += token not in top
            scale = (1 - mu[top].sum()) / (1 - pi[top].sum())
            expected = (mu * weight(pi / mu) - scale * weight(1 / scale) * pi)[top] @ log_pi[top]
            gains.append(advantage * (weight(pi / mu)[token] * log_pi[token] - expected))
    (-torch.stack(gains).mean()).backward()
    _, gradients = step_with_gradients(trainer, make_record(traces, [1.0, 0.0], temperature=0.7), traces)
    assert_same_gradients(gradients, plain, atol=1e-5)
    assert 0 < drawn_from_tail < len(gains)


@pytest.mark.long
def test_a_run_with_score_centering_stores_the_samplers_probabilities_and_its_log_replays(tmp_path):
    recipe = write_recipe(
        tmp_path,
        run={"steps": 4},
        model={"tiny": {"layers": 1}},
        algorithm={"objective": "score-centering"},
        trainer={"threads": 1},
        schedule={"max_staleness": 2, "force_staleness": True},
        engine={"workers": 0},
        check={"enabled": False},
        checkpoint={"every": 2},
    )
    freewheel("train", recipe)
    run = RunFiles(tmp_path / "run")
    with closing(Database(run.path / "episodes.db")) as database:
        (trace,) = Ledger(database).episodes(run.records()[-1].episodes)[0].traces
    assert torch.tensor(trace.support_logprobs).exp().sum() == approx(trace.action_tokens, abs=1e-3)
    run.assert_replay_is_exact(2)


@pytest.fixture(scope="module", params=["qwen3_moe renormalised", "qwen3_moe", "mixtral"])
def mixture(request, tmp_path_factory):
    settings = (
        {"num_local_experts": 6}
        if request.param == "mixtral"
        else EXPERTS | {"norm_topk_prob": " " in request.param}
    )
    return save_model(tmp_path_factory.mktemp("moe"), request.param.split()[0], **settings)


def plain_routes(model, tokens):
    logits = torch.stack(model(torch.tensor([list(tokens)]), output_router_logits=True).router_logits, 1)
    return logits.topk(2).indices.sort().values.flatten().tolist()


def test_4_prompt_tokens_3_sampled_an_abort_and_2_more_give_8_aligned_rows_of_routes(mixture):
    class Interrupted:
        """An engine whose requests are aborted after three steps, as by a weight sync."""

        calls = 0

        async def generate(self, request):
            done = []
            bench.engine.submit(0, request, done.append)
            for _ in range(3):
                bench.engine.step()
            bench.engine.drop_cache()
            self.calls += 1
            return done[0]

    bench = Bench(mixture, guess_tokens=0)
    prompt = random_tokens(4, 0)
    engine = Interrupted()
    completion = asyncio.run(
        Router([engine]).generate(0, Request(prompt, 5, 1.0, frozenset(), routes_from=0))
    )
    assert engine.calls == 2 and len(completion.routes) == 8 * 2 * 2
    assert list(completion.routes) == plain_routes(plain_model(mixture), [*prompt, *completion.tokens[:-1]])


def test_routes_hold_through_a_cache_too_small_for_its_requests_and_through_draft_tokens(mixture):
    prompts = [[5, 6, 7] * 4] * 2 + [random_tokens(14, seed) for seed in range(4)]
    plain = plain_model(mixture)
    for (trace,) in sampled_traces(Bench(mixture, capacity=40), prompts, routes_from=0):
        assert list(trace.routes) == plain_routes(plain, trace.tokens[:-1])


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_trainer_uses_the_recorded_experts_and_the_router_still_learns(mixture, checkpointing):
    traces = sampled_traces(Bench(mixture), [random_tokens(9, 0)] * 3, routes_from=0)
    plain = plain_model(mixture)
    shared = len(Pack({(episode, 0): traces[episode][0] for episode in range(3)}, CPU).tokens_T)
    routes = traces[0][0].routes
    # Send the fifth token to other experts in the first layer.
    other_experts = sorted({*range(6)} - {routes[16], routes[17]})
    routes[16], routes[17] = other_experts[:2]
    assert len(Pack({(episode, 0): traces[episode][0] for episode in range(3)}, CPU).tokens_T) >= shared + 5

    def replay(layer, router, inputs, output):
        experts = torch.tensor([*replayed, *replayed[-4:]]).view(-1, 2, 2)[:, layer]
        weights = output[0].softmax(-1).gather(1, experts)
        return (
            output[0],
            weights / weights.sum(-1, keepdim=True) if getattr(router, "norm_topk_prob", True) else weights,
            experts,
        )

    for number, layer in enumerate(plain.model.layers):
        layer.mlp.gate.register_forward_hook(lambda *args, number=number: replay(number, *args))
    logprobs = []
    for (trace,) in traces:
        replayed = trace.routes
        logprobs.append(action_logprobs(plain, trace))
    (-torch.cat(logprobs).mean()).backward()
    trainer = make_trainer(mixture, activation_checkpointing=checkpointing)
    result, gradients = step_with_gradients(trainer, make_record(traces, [0.0] * 3), traces)
    assert_same_gradients(gradients, plain, atol=1e-5)
    assert 0 < result.metrics["route_disagreement"] < 0.2 and 1 <= result.metrics["expert_load_max"] <= 3


def test_replay_closes_most_of_the_gap_to_a_bf16_engine(mixture):
    traces = sampled_traces(
        Bench(mixture, dtype=torch.bfloat16), [random_tokens(30, seed) for seed in range(48)], routes_from=0
    )
    kls = []
    for _ in range(2):
        record = make_record(traces, [1.0] + [0.0] * 47, temperature=0.7)
        kls.append(make_trainer(mixture, {"name": "grpo"}).step(record, traces).metrics["mismatch_kl"])
        for (trace,) in traces:
            del trace.routes[:]
    assert kls[0] < kls[1] / 2


def test_a_router_that_cannot_be_replayed_trains_without_replay_and_says_so(tmp_path):
    folder = save_model(tmp_path, "phimoe", num_local_experts=4, num_experts_per_tok=2)
    traces = sampled_traces(Bench(folder), [random_tokens(9, 0)] * 2, routes_from=0)
    trainer = make_trainer(folder, {"name": "grpo"})
    assert (
        trainer.step(make_record(traces, [1.0, 0.0], temperature=0.7), traces).metrics["mismatch_max"] < 1e-4
    )
    assert "PhimoeForCausalLM trains without routing replay" in trainer.notices["no_routing_replay"]
    assert not make_trainer(folder, {"name": "grpo"}, routing_replay=False).notices


@pytest.mark.parametrize("kind", MIXTURES)
def test_every_kind_of_router_is_replayed_through_held_prefixes(tmp_path, kind):
    folder = save_model(tmp_path, kind, **MIXTURES[kind])
    prompts = [random_tokens(30, 0) + random_tokens(3, seed) for seed in range(4)]
    traces = sampled_traces(Bench(folder), prompts, routes_from=0)
    assert_packed_gradients_are_plain(folder, 16, 1e-4, traces, activation_checkpointing=True)

    trainer = make_trainer(folder, {"name": "grpo"})
    received = []
    for module in trainer.policy.model.modules():
        if hasattr(module, "experts"):
            module.experts.register_forward_pre_hook(lambda _, inputs: received.append(inputs[1]))
    (trace,) = traces[0]
    trace.own_routes = array("B", [(expert + 3) % 8 for expert in trace.routes])
    metrics = trainer.step(make_record(traces[:1], [1.0]), traces[:1]).metrics
    assert torch.stack(received, 1).flatten().tolist() == list(trace.routes)
    assert metrics["route_disagreement"] > 0.5 and metrics["mismatch_max"] > 1e-3


def test_a_sigmoid_router_weighs_replayed_experts_by_its_own_rule(tmp_path):
    policy = make_trainer(save_model(tmp_path, "glm4_moe", **MIXTURES["glm4_moe"])).policy
    router = policy.model.model.layers[1].mlp.gate
    hidden = torch.randn(1, 64)
    router.e_score_correction_bias.normal_()  # it takes part in the choice, and not in the weights
    policy.routing.replay(torch.tensor([[1, 6]], dtype=torch.uint8))
    scores = (router.weight[[1, 6]] @ hidden[0]).sigmoid()
    assert router(hidden)[1][0].tolist() == approx((2.5 * scores / scores.sum()).tolist())


@pytest.mark.long
def test_tiny_moe_learns_under_top_p_and_a_forced_lag_and_its_log_replays(tmp_path):
    recipe = write_recipe(
        tmp_path,
        run={"steps": 24},
        model={"name": "tiny-moe", "tiny": {"layers": 2}},
        rollout={"top_p": 0.9},
        algorithm={"name": "ppo-ewma", "entropy_bonus": 0.001},
        trainer={"batch_size": 32, "threads": 1, "minibatches": 2, "lr": 2e-3},
        schedule={"max_staleness": 2, "force_staleness": True},
        checkpoint={"every": 12},
    )
    freewheel("train", recipe)
    run = RunFiles(tmp_path / "run")
    assert run.steps[0]["train/reward"] < 0.35 and run.steps[-1]["train/reward"] > 0.5
    assert [row["train/staleness_mean"] for row in run.steps] == [0, 1] + [2] * 22
    assert max(row["train/mismatch_max"] for row in run.steps) < 1e-3
    assert run.steps[0]["train/route_disagreement"] < max(
        row["train/route_disagreement"] for row in run.steps
    )
    run.assert_replay_is_exact(12)
