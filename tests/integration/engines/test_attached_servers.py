"""A real server that was started as the manual says is rehearsed, and then serves a run."""

import asyncio

import pytest

from freewheel.config.sections.workers import EngineSettings
from freewheel.engines.servers.api import ServerRequirements
from freewheel.engines.servers.http import ConnectionPool, ServerError
from freewheel.engines.servers.vllm import Vllm

from support.models import save_model
from support.real_servers import DENSE, Server, assert_it_learns, started_by_hand
from support.rehearsals import Rehearsal, with_status

KEY = "sesame"
FLAGS = {
    "vllm": ["--enable-scale-out", "--logprobs-mode", "processed_logprobs", "--tensor-parallel-size", "2"],
    "sglang": [],
}


@pytest.fixture(
    scope="module", params=[pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in FLAGS]
)
def server(request, tmp_path_factory):
    kind = request.param
    shape = DENSE | {"tie_word_embeddings": False, "eos_token_id": [2, *range(200, 230)]}
    model = save_model(tmp_path_factory.mktemp("attached") / "model", "qwen3", **shape)
    with started_by_hand(
        kind, model, *FLAGS[kind], VLLM_SERVER_DEV_MODE="1", SGLANG_ADMIN_API_KEY=KEY
    ) as client:
        yield Server(kind, model, client)


@pytest.fixture
def sections(server, monkeypatch):
    """Those of a recipe that uses the server."""
    monkeypatch.setenv("SERVER_KEY", KEY)
    return {
        "engine": {
            "kind": server.kind,
            "urls": [server.url],
            "api_key_env": "SERVER_KEY",
            "dtype": "float32",
        },
        "rollout": {"workers": 1},
        "schedule": {"mode": "async"},
    }


def test_its_rehearsal_passes_every_link(server, sections, tmp_path):
    links = Rehearsal(tmp_path, server.model).run(**sections)
    assert list(links) == with_status(links, "ok")
    assert {"rollout workers", "changed weights", "servers restored"} <= set(links)


def test_a_model_learns_on_it_through_a_rollout_worker_with_every_sync_verified(server, sections, tmp_path):
    assert_it_learns(tmp_path, server.model, **sections)


def test_one_error_puts_vllms_replies_out_of_step_so_one_that_was_left_paused_is_refused(server):
    """It comes last, since it ruins the server."""
    if server.kind != "vllm":
        pytest.skip("SGLang's ranks send one reply between them")

    async def prepare():
        api = Vllm(ConnectionPool(server.url), ServerRequirements(EngineSettings(), server.model, 100))
        try:
            await api.missing_flags()
            await api.prepare()
        finally:
            await api.http.close()

    server.client.headers["Connection"] = "close"  # it hangs up after an error, without saying so
    harmless = {"method": "synchronize_device"}
    server.client.post("/pause").raise_for_status()
    with pytest.raises(ServerError, match="Restart it"):
        asyncio.run(prepare())
    assert server.client.post("/collective_rpc", json=harmless).is_success
    assert server.client.post("/finish_weight_update", json={}).is_error
    assert server.client.post("/collective_rpc", json=harmless).is_error  # with the other rank's error
