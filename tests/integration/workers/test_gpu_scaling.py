"""NCCL, FSDP2 and servers on real GPUs. Each test is skipped unless there are as many as it needs."""

import os

import pytest
import torch
from pytest import approx

from freewheel.config.mesh import Mesh
from freewheel.config.sections.workers import TrainerSettings
from freewheel.model.ranks import Ranks
from freewheel.model.sharded import ShardedPolicy
from freewheel.network import LOOPBACK
from freewheel.trainer.trainer import Trainer
from freewheel.weight_sync.process_groups import NcclGroup
from freewheel.workers.placement import WorkerPlacement

from support.families import MIXTURES
from support.layouts import add_routes
from support.models import branching_traces, make_record, make_trainer, save_model
from support.runs import RunFiles, freewheel, write_recipe

pytestmark = pytest.mark.gpu
FOUND = {"trainer": {"devices": [], "batch_size": 32}, "engine": {"devices": []}}


def needs(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"it needs {count} GPUs")


def learns(folder, *overrides, **sections):
    freewheel("train", write_recipe(folder, run={"steps": 40}, **FOUND, **sections), *overrides)
    run = RunFiles(folder / "run")
    run.assert_each_step_was_done_once()
    assert run.steps[-1]["train/reward"] > run.steps[0]["train/reward"] + 0.2
    assert run.worst_mismatch < 5e-3 and not run.events("restart")


def step_as_the_only_rank(_, folder):
    # Where there are several, this is not the one that has the rank's number.
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    ranks = Ranks(0, Mesh())
    ranks.connect((LOOPBACK, 0), device)
    assert torch.distributed.group.WORLD.bound_device_id == device
    traces = branching_traces()
    record = make_record(traces, [0.0] * 8, budget=30)
    policy = ShardedPolicy(folder, device, torch.float32, None, ranks, torch.bfloat16)
    sharded = Trainer(policy, TrainerSettings(micro_batch_tokens=30, compile=True), None, torch.bfloat16)
    norms = [trainer.step(record, traces).metrics["grad_norm"] for trainer in (sharded, make_trainer(folder))]
    assert norms[0] == approx(norms[1], rel=0.05)
    total = torch.ones(1, device=device)
    torch.distributed.all_reduce(total)
    NcclGroup().connect(1).broadcast(total)
    assert total.item() == 1
    torch.distributed.destroy_process_group()


def test_fsdp_and_both_kinds_of_nccl_group_work_with_one_rank(model):
    torch.multiprocessing.spawn(step_as_the_only_rank, (model,))


@needs(2)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
def test_two_ranks_give_one_gpus_gradient(harness, model, dtype, tolerance):
    traces = branching_traces()
    norms = []
    record = make_record(traces, [1.0, 0.0] * 4, budget=40)
    for ranks in (1, 2):
        places = [WorkerPlacement(f"cuda:{rank}", dtype, 1, gpus=(rank,)) for rank in range(ranks)]
        trainer = harness.start_trainer(model, ranks, {"name": "ppo-ewma", "advantage": "gae"}, places=places)
        norms.append(harness.step(trainer, record, traces).metrics["grad_norm"])
    assert norms[1] == approx(norms[0], rel=tolerance)


@needs(2)
@pytest.mark.parametrize("key", ["replicas", "context_parallel", "expert_parallel"])
def test_each_axis_of_the_mesh_gives_one_gpus_gradient(harness, tmp_path, key):
    folder = save_model(tmp_path, "qwen3_moe", **MIXTURES["qwen3_moe"])
    traces = add_routes(branching_traces(), layers=2)  # or rounding could change a token's experts
    record = make_record(traces, [1.0, 0.0] * 4, budget=40)
    norms = []
    for ranks in (1, 2):
        places = [WorkerPlacement(f"cuda:{rank}", "bfloat16", 1, gpus=(rank,)) for rank in range(ranks)]
        trainer = harness.start_trainer(folder, ranks, {"name": "ppo"}, {key: ranks}, places=places)
        norms.append(harness.step(trainer, record, traces).metrics["grad_norm"])
    assert norms[1] == approx(norms[0], rel=0.1)


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(["engine.weights=disk"], marks=needs(1)),
        pytest.param(["engine.weights=broadcast", "engine.bucket_mb=0.1"], marks=needs(2)),
        pytest.param(["trainer.workers=2", "engine.workers=0", "schedule.mode=sync"], marks=needs(2)),
        pytest.param(["trainer.workers=2", "trainer.context_parallel=2"], marks=needs(3)),
        pytest.param(
            ["trainer.workers=2", "engine.weights=broadcast", "schedule.mode=hybrid"], marks=needs(3)
        ),
    ],
    ids=" ".join,
)
def test_a_run_learns(tmp_path, overrides):
    learns(tmp_path, *overrides)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(["schedule.mode=sync", "engine.workers=0"], marks=needs(1)),
        pytest.param(["engine.workers=1", "engine.bucket_mb=0.1"], marks=needs(2)),
        pytest.param(["engine.workers=1", "model.name=tiny-moe", "rollout.top_k=50"], marks=needs(2)),
        pytest.param(["engine.workers=1", "engine.tensor_parallel=2"], marks=needs(3)),
    ],
    ids=" ".join,
)
def test_a_run_learns_on_a_server(tmp_path, kind, overrides):
    variable = f"FREEWHEEL_{kind.upper()}"
    program = os.environ.get(variable, "")
    if not os.path.isfile(program):
        pytest.skip(f"${variable} names no program")
    shape = {"tiny": {"width": 128, "mlp_width": 256}}  # heads of 64, which servers have kernels for
    learns(tmp_path, f"engine.kind={kind}", f"engine.program={program}", *overrides, model=shape)
