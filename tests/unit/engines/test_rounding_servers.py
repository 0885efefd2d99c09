"""Which servers may round away a change of the weights, by their own descriptions of themselves."""

import asyncio
import json

import pytest

from freewheel.config.sections.workers import EngineSettings
from freewheel.engines.servers.api import ServerRequirements
from freewheel.engines.servers.http import ConnectionPool
from freewheel.engines.servers.sglang import Sglang
from freewheel.engines.servers.vllm import Vllm

from support.servers import routing


@pytest.mark.parametrize(
    ("api_type", "dtype", "quantization", "stored_dtype", "rounds"),
    [
        (Vllm, "torch.bfloat16", None, "float32", False),
        (Vllm, "torch.bfloat16", "fp8", "bfloat16", True),
        (Vllm, "torch.float16", None, "bfloat16", True),
        (Sglang, "auto", None, "bfloat16", False),
        (Sglang, "auto", None, "float32", True),
        (Sglang, "half", None, "bfloat16", True),
    ],
)
def test_quantising_and_fp16_count(tmp_path, api_type, dtype, quantization, stored_dtype, rounds):
    (tmp_path / "config.json").write_text(json.dumps({"dtype": stored_dtype}))
    model = {"dtype": dtype, "quantization": quantization}
    info = model if api_type is Sglang else {"vllm_config": {"model_config": model}}

    async def ask(url):
        connections = ConnectionPool(url)
        try:
            api = api_type(connections, ServerRequirements(EngineSettings(), tmp_path, 100))
            return await api.rounds_weights()
        finally:
            await connections.close()

    with routing({"/server_info": [(200, info)]}) as server:
        assert asyncio.run(ask(server.url)) is rounds
