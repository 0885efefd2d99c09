"""Answers that a real server gives only now and then, from a server that gives them at once."""

import asyncio
import base64
import math
from pathlib import Path

import numpy as np
import pytest

from freewheel.config.loading import load_recipe
from freewheel.config.sections.workers import EngineSettings
from freewheel.config.stored import dump_recipe
from freewheel.engines.protocol import Completion, Request
from freewheel.engines.servers import sglang
from freewheel.engines.servers.api import ServerRequirements, ServerVersions
from freewheel.engines.servers.engine import ServerEngine
from freewheel.engines.servers.experts import ExpertLayout
from freewheel.engines.servers.http import ConnectionPool, ServerError
from freewheel.engines.servers.sglang import Sglang
from freewheel.engines.servers.vllm import Vllm
from freewheel.errors import InputError, RunError
from freewheel.records import BroadcastInit

from support.servers import routing, serving

STOP = 7
REQUEST = Request([1, 2], 3, 1.0, frozenset([STOP]), routes_from=0)


def call(api_type, routes, action, **needs):
    """The result of `action(api)`, and the paths that were asked for."""

    async def run(url):
        connections = ConnectionPool(url)
        api = api_type(connections, ServerRequirements(EngineSettings(), Path(), 100, **needs))
        try:
            return await action(api)
        finally:
            await connections.close()

    with routing(routes) as server:
        return asyncio.run(run(server.url)), server.paths


def sglang_reply(finish, tokens, logprob=-0.5, matched=None, **meta):
    meta |= {"finish_reason": {"type": finish, "matched": matched}, "weight_version": "0"}
    meta["output_token_logprobs"] = [[logprob, token, None] for token in tokens]
    return {"/generate": [(200, {"meta_info": meta})]}


def generate(routes, **needs):
    return call(Sglang, routes, lambda api: ServerEngine(api).generate(REQUEST), **needs)[0]


@pytest.mark.parametrize(
    ("reported", "tokens", "finish"),
    [
        ("abort", [5, STOP], "stop"),
        ("abort", [5, 5, 5], "length"),
        ("abort", [5, 5, STOP], "stop"),
        ("abort", [5, 5], "abort"),
        ("abort", [], "abort"),
        ("stop", [5, 6], "abort"),
        ("stop", [5, 5, 6], "length"),
        ("length", [5], "abort"),
    ],
)
def test_the_tokens_decide_whether_a_turn_has_ended(reported, tokens, finish):
    completion = generate(sglang_reply(reported, tokens))
    assert completion.tokens == tokens
    assert completion.finish == finish


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        (sglang_reply("length", []), "sampled nothing after a prompt of 2"),
        (sglang_reply("stop", [STOP], logprob=None), "not a number"),
        (sglang_reply("stop", [STOP], matched="NaN happened"), "not numbers"),
    ],
)
def test_a_reply_that_is_no_sample_is_an_error(routes, message):
    with pytest.raises(RunError, match=message):
        generate(routes)


def test_a_score_that_sglang_writes_as_null_is_not_a_number():
    routes = sglang_reply("length", [5], output_token_ids_logprobs=[[[None, 2, None]]])
    (score,), _ = call(Sglang, routes, lambda api: ServerEngine(api).score([1, 2], 1, 1.0))
    assert math.isnan(score)


def with_experts(finish, chosen):
    encoded = base64.b64encode(np.array(chosen, np.int32).tobytes()).decode()
    layout = ExpertLayout(count=8, per_token=2, layers=len(chosen[0]))
    return generate(sglang_reply(finish, [5], routed_experts=encoded), experts=layout)


def test_routes_are_sorted_and_leave_out_the_layers_that_have_no_experts():
    completion = with_experts("abort", [[[0, 0], [3, 0], [0, 0], [1, 2]], [[0, 0], [7, 6], [0, 0], [5, 4]]])
    assert list(completion.routes) == [0, 3, 1, 2, 6, 7, 4, 5]


@pytest.mark.parametrize("chosen", [[[[0, 0]], [[0, 0]]], [[[1, 2]], [[0, 0]]]])
def test_routes_that_the_server_did_not_record_are_never_replayed(chosen):
    with pytest.raises(RunError, match=r"did not record the experts.*--moe-runner-backend"):
        with_experts("abort", chosen)


def test_too_few_routes_drop_an_aborted_turn_and_fail_any_other():
    assert with_experts("abort", [[[1, 2], [3, 4]]]) == Completion()
    with pytest.raises(RunError, match="left out the routes"):
        with_experts("length", [[[1, 2], [3, 4]]])


def test_a_server_whose_tokens_are_coming_is_not_asked_for_a_sign_of_life():
    async def main(api):
        engine = ServerEngine(api)
        signs = []
        for _ in range(2):
            await engine.generate(REQUEST)
            signs.append(await engine.progress())
        return [*signs, await engine.progress()]

    signs, paths = call(Sglang, sglang_reply("stop", [STOP]) | {"/health_generate": [(200, "")]}, main)
    assert len(set(signs)) == 3 and paths == ["/generate", "/generate", "/health_generate"]


def test_a_vllm_that_returns_supports_is_asked_for_scores_with_a_top_k_that_cuts_nothing():
    listed = {"content": [{"top_logprobs": [{"token_id": 2, "logprob": -0.25}]}]}

    def answer(body):
        status = 200 if body["sampling_params"].get("top_k", 0) > 10**6 else 400
        return (
            status,
            {"choices": [{"token_ids": [2], "logprobs": listed}]},
            {"Content-Type": "application/json"},
        )

    async def score(url):
        api = Vllm(ConnectionPool(url), ServerRequirements(EngineSettings(), Path(), 100, supports=True))
        try:
            return await ServerEngine(api).score([1, 2], 1, 1.0)
        finally:
            await api.http.close()

    with serving(answer) as server:
        assert asyncio.run(score(server.url)) == [-0.25]


def test_sglangs_own_health_timeout_is_no_verdict_but_another_error_is(monkeypatch):
    monkeypatch.setattr(sglang, "ASK_AGAIN_SECONDS", 0)
    _, paths = call(Sglang, {"/health_generate": [(503, ""), (503, ""), (200, "")]}, Sglang.progress)
    assert len(paths) == 3
    with pytest.raises(ServerError, match="500"):
        call(Sglang, {"/health_generate": [(500, "")]}, Sglang.progress)


def test_joining_a_broadcast_provokes_no_error_in_vllms_workers():
    routes = dict.fromkeys(("/shutdown_weight_transfer_engine", "/init_weight_transfer_engine"), ((200, {}),))
    _, paths = call(Vllm, routes, lambda api: api.join_broadcast(BroadcastInit(3, "nccl", "bfloat16", [])))
    assert paths == list(routes)


@pytest.mark.parametrize(
    ("is_paused", "ranks", "broadcast", "is_refused"),
    [(True, 2, False, True), (True, 1, True, True), (True, 1, False, False), (False, 2, True, False)],
)
def test_a_vllm_that_was_left_in_a_weight_update_must_be_restarted(is_paused, ranks, broadcast, is_refused):
    routes = {"/is_paused": [(200, {"is_paused": is_paused})], "/resume": [(200, {})]}

    async def prepare(api):
        api.ranks = ranks
        await api.prepare()

    if is_refused:
        with pytest.raises(ServerError, match="Restart it"):
            call(Vllm, routes, prepare, broadcast=broadcast)
    else:
        assert call(Vllm, routes, prepare, broadcast=broadcast)[1][-1] == "/resume"


@pytest.mark.parametrize("override", ["rollout.temperature=2.5", "eval.val.temperature=0.001"])
def test_a_temperature_that_vllm_would_refuse_or_change_is_refused_in_the_recipe(override):
    assert load_recipe("cluster-moe", [override])
    with pytest.raises(InputError, match=f"{override.partition('=')[0]} is .* only at 0.01 to 2"):
        load_recipe("cluster-dense", [override])


def test_a_run_that_was_stored_with_such_a_temperature_opens_but_takes_no_new_one(tmp_path):
    stored = dump_recipe(load_recipe("cluster-dense", ["eval.val.temperature=0.0125"]))
    (tmp_path / "recipe.toml").write_text(stored.replace("temperature = 0.0125", "temperature = 0.001"))
    (tmp_path / "episodes.db").touch()
    assert load_recipe(tmp_path, ["run.steps=9"]).eval[0].temperature == 0.001
    with pytest.raises(InputError, match=r"rollout\.temperature is 2\.5"):
        load_recipe(tmp_path, ["rollout.temperature=2.5"])


def test_a_top_k_whose_tokens_sglang_would_not_list_is_refused_in_the_recipe():
    assert load_recipe("cluster-moe", ["rollout.top_k=4096"])
    assert load_recipe("cluster-dense", ["rollout.top_k=4097"])
    with pytest.raises(InputError, match=r"rollout\.top_k is 4097, but SGLang lists at most 4096"):
        load_recipe("cluster-moe", ["rollout.top_k=4097"])


def test_each_server_reports_its_versions():
    routes = {
        "/version": [(200, {"version": "0.32.0"})],
        "/server_info": [(200, {"system_env": {"torch_version": "2.13.0+cu130"}})],
    }
    assert call(Vllm, routes, Vllm.versions)[0] == ServerVersions("0.32.0", "2.13.0+cu130")
    for version, torch in (("1.0.1", "2.15"), ("1.1.0", None)):
        routes = {"/server_info": [(200, {"version": version})]}
        assert call(Sglang, routes, Sglang.versions)[0] == ServerVersions(version, torch)
