"""Answers that a real server gives only now and then, from a server that gives them at once."""

import asyncio
from pathlib import Path

import pytest

from freewheel.config.sections.workers import EngineSettings
from freewheel.engines.protocol import Request
from freewheel.engines.servers import sglang
from freewheel.engines.servers.api import ServerRequirements, ServerVersions
from freewheel.engines.servers.engine import ServerEngine
from freewheel.engines.servers.http import ConnectionPool, ServerError
from freewheel.engines.servers.sglang import Sglang
from freewheel.engines.servers.vllm import Vllm
from freewheel.records import BroadcastInit

from support.servers import routing

STOP = 7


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


@pytest.mark.parametrize(
    ("tokens", "finish"),
    [([5, STOP], "stop"), ([5, 5, 5], "length"), ([5, 5, STOP], "stop"), ([5, 5], "abort"), ([], "abort")],
)
def test_an_abort_that_came_with_the_turns_last_token_ends_the_turn(tokens, finish):
    meta = {"finish_reason": {"type": "abort"}, "weight_version": "0"}
    meta["output_token_logprobs"] = [[-0.5, token, None] for token in tokens]
    request = Request([1, 2], 3, 1.0, frozenset([STOP]))
    routes = {"/generate": [(200, {"meta_info": meta})]}
    completion, _ = call(Sglang, routes, lambda api: ServerEngine(api).generate(request))
    assert completion.tokens == tokens
    assert completion.finish == finish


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


def test_each_server_reports_its_versions():
    routes = {
        "/version": [(200, {"version": "0.32.0"})],
        "/server_info": [(200, {"system_env": {"torch_version": "2.13.0+cu130"}})],
    }
    assert call(Vllm, routes, Vllm.versions)[0] == ServerVersions("0.32.0", "2.13.0+cu130")
    for version, torch in (("1.0.1", "2.15"), ("1.1.0", None)):
        routes = {"/server_info": [(200, {"version": version})]}
        assert call(Sglang, routes, Sglang.versions)[0] == ServerVersions(version, torch)
