"""The cluster recipes' command lines for their servers, in the servers' own argument parsers."""

import json
import subprocess
from dataclasses import replace

import pytest

from freewheel.config.loading import load_recipe
from freewheel.engines.servers import SERVER_APIS
from freewheel.engines.servers.http import ConnectionPool
from freewheel.workers.placement import Hardware, place_workers
from freewheel.workers.services.server import server_requirements
from freewheel.workers.specs import EngineSpec

from support.models import save_model
from support.paths import SUPPORT
from support.real_servers import MIXTURE, python_of

EVERY_OPTION = ["schedule.mode=hybrid", "lora.rank=24", "rollout.top_k=50", "engine.cuda_graphs=false"]
VLLM_VALUES = {
    "engine": {"tensor_parallel_size": 4, "gpu_memory_utilization": 0.8, "max_model_len": 8192},
    "evaluator": {"gpu_memory_utilization": 0.28, "weight_transfer_config": None},
    "colocated": {"enable_sleep_mode": True, "max_lora_rank": 32, "return_sampling_mask": True},
}
SGLANG_VALUES = {
    "engine": {"tp_size": 4, "mem_fraction_static": 0.8, "enable_return_routed_experts": True},
    "evaluator": {"mem_fraction_static": 0.7, "enable_return_routed_experts": False},
    "colocated": {"enable_memory_saver": True, "enable_weights_cpu_backup": True, "max_lora_rank": 24},
}


def servers_of(recipe, model):
    """The first server of each role, on 32 GPUs."""
    placement = place_workers(recipe, Hardware(cores=256, gpus=32), evaluates=True)
    rollout = EngineSpec(
        recipe.engine,
        recipe.rollout.max_episode_tokens,
        seed=-1,
        lora=recipe.lora,
        routes=recipe.trainer.routing_replay,
        supports=recipe.rollout.support_limit is not None,
    )
    roles = {
        "engine": (placement.engines, replace(rollout, broadcast=placement.to_engines == "broadcast")),
        "evaluator": (placement.evaluators, EngineSpec(recipe.evaluator, rollout.max_episode_tokens, seed=0)),
        "colocated": (placement.colocated_servers, replace(rollout, sleeps=True)),
    }
    api_type = SERVER_APIS[recipe.engine.kind]
    return {
        role: api_type(ConnectionPool(""), server_requirements(model, places[0], spec))
        for role, (places, spec) in roles.items()
        if places
    }


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        pytest.param("cluster-dense", "vllm", VLLM_VALUES, marks=pytest.mark.vllm),
        pytest.param("cluster-moe", "sglang", SGLANG_VALUES, marks=pytest.mark.sglang),
    ],
    ids=["vllm", "sglang"],
)
def test_the_server_understands_every_flag_and_variable(tmp_path, model, name, kind, expected):
    if name == "cluster-moe":
        model = save_model(tmp_path, "qwen3_moe", **MIXTURE)
    with_options = servers_of(load_recipe(name, EVERY_OPTION), model)
    servers = servers_of(load_recipe(name), model) | {"colocated": with_options["colocated"]}
    lines = [server.arguments("127.0.0.1", 8000) for server in servers.values()]
    variables = [variable for server in servers.values() for variable in server.environment()]
    done = subprocess.run(
        [python_of(kind), SUPPORT / "parse_server_flags.py"],
        input=json.dumps([kind, lines, variables]),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    parsed, unknown_variables = json.loads(done.stdout.splitlines()[-1])
    assert not unknown_variables
    for role, values in zip(servers, parsed, strict=True):
        assert {key: values[key] for key in expected[role]} == expected[role]
