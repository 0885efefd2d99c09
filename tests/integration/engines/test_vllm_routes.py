"""What a CPU build of vLLM can't start with, against vLLM's own routes and message types."""

import asyncio
import os
import socket
import subprocess
from pathlib import Path

import pytest

from freewheel.config.sections.workers import EngineSettings
from freewheel.engines.protocol import Request
from freewheel.engines.servers.api import ServerRequirements
from freewheel.engines.servers.engine import ServerEngine
from freewheel.engines.servers.experts import ExpertLayout
from freewheel.engines.servers.http import ConnectionPool
from freewheel.engines.servers.vllm import Vllm
from freewheel.network import LOOPBACK
from freewheel.records import BroadcastInit

from support.paths import SUPPORT
from support.real_servers import ENVIRONMENT, python_of

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def url():
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
        command = [python_of("vllm"), SUPPORT / "vllm_routes.py", str(listener.fileno())]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()], env=os.environ | ENVIRONMENT)
    with process:
        yield f"http://{LOOPBACK}:{port}"
        process.kill()


def call(url, action, **needs):
    async def main():
        api = Vllm(ConnectionPool(url), ServerRequirements(EngineSettings(), Path(), 100, **needs))
        try:
            return await action(api)
        finally:
            await api.http.close()

    return asyncio.run(main())


def test_its_workers_can_read_a_broadcasts_messages(url):
    buckets = [[("embedding", (4, 2)), ("norm", (2,))], [("head", (4, 2))]]
    broadcast_init = BroadcastInit(3, "nccl", "bfloat16", buckets, nccl_id=bytes(range(128, 256)))

    async def broadcast(api):
        await api.join_broadcast(broadcast_init)
        await api.receive_broadcast(broadcast_init)
        return await api.http.get("/calls")

    names, payloads = zip(*call(url, broadcast), strict=True)
    assert names == ("shutdown", "init", "start", "update", "update", "finish")
    _, init, _, first, second, _ = payloads
    assert bytes(init["id"]) == broadcast_init.nccl_id
    assert (init["rank_offset"], init["world_size"], init["packed"]) == (1, 3, True)
    assert first == {"names": ["embedding", "norm"], "shapes": [[4, 2], [2]], "dtype_names": ["bfloat16"] * 2}
    assert second["names"] == ["head"]


def test_an_aborted_turn_keeps_its_routes_and_its_supports(url):
    request = Request([4, 5, 6], 10, 1.0, frozenset(), top_k=2, routes_from=1)
    experts = ExpertLayout(count=8, per_token=2, layers=2)
    completion = call(url, lambda api: ServerEngine(api).generate(request), experts=experts, supports=True)
    assert (completion.finish, completion.tokens, completion.logprobs) == ("abort", [8, 9], [-0.5, -0.25])
    assert list(completion.routes) == [0, 1, 0, 2, 0, 3]
    assert completion.supports == [[8, 9], [9, 10]] and completion.prefilled == 2
