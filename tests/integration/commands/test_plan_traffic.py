"""The bytes that `freewheel plan` expects a mesh to move, against what real ranks move."""

from pathlib import Path
from statistics import fmean

import pytest
from pytest import approx

from freewheel.commands.plan.memory import ModelSize
from freewheel.commands.plan.traffic import Traffic
from freewheel.config.loading import load_recipe
from freewheel.model.folder import read_config
from freewheel.runtime.group import ClientGroup

from support.counting_ranks import COUNTING_RANK, CountingService
from support.families import MIXTURES
from support.models import random_tokens, save_model, trace_of
from support.runs import write_recipe

pytestmark = pytest.mark.long
RANKS = 4


@pytest.fixture(scope="module", autouse=True)
def workers_can_import_the_tests():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
        yield


@pytest.fixture(scope="module")
def ranks(module_harness):
    async def start():
        address = await module_harness.runtime.reserve_address("")
        services = [COUNTING_RANK(rank, RANKS, address) for rank in range(RANKS)]
        return ClientGroup([await module_harness.runtime.start("rank", service) for service in services])

    return module_harness.run(start())


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"replicas": 2},
        {"context_parallel": 2},
        {"context_parallel": 4, "activation_checkpointing": True},
        {"expert_parallel": 2},
        {"expert_parallel": 2, "context_parallel": 2, "replicas": 2, "activation_checkpointing": True},
    ],
    ids=str,
)
def test_the_expected_traffic_is_that_of_a_real_step(module_harness, ranks, tmp_path, keys):
    folder = save_model(tmp_path / "model", "qwen3_moe", **MIXTURES["qwen3_moe"])
    trainer = {"workers": RANKS, "devices": [], "routing_replay": False, **keys}
    recipe = load_recipe(write_recipe(tmp_path, trainer=trainer))
    traces = [
        [trace_of([10 + seed, *random_tokens(8, seed)], random_tokens(24, seed))] for seed in range(RANKS)
    ]
    replies = module_harness.call(ranks, CountingService.count, folder, recipe, traces)

    def moved(kind):
        return fmean(sizes[kind] for sizes, _ in replies)

    traffic = Traffic.of(recipe, ModelSize.of(read_config(folder)), RANKS)
    mesh = traffic.mesh
    tokens = replies[0][1] / RANKS
    # In a group of two, a rank receives as much as an all-reduce's buffer holds.
    real = [moved("shards") + moved("all-reduce")]
    real.append(moved("all-to-all") * (1 - 1 / max(mesh.context, mesh.experts)))
    expected = [traffic.dense + traffic.experts + traffic.replicas]
    expected.append(tokens * (traffic.attention + traffic.routing))
    print(f"Real {real}, expected {expected}.")
    assert expected == approx(real, rel=0.05)
