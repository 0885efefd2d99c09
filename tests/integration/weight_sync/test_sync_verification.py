"""An engine that doesn't take the weights is found out, however small the step, and no other is accused."""

import itertools
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from freewheel.config.sections.model import LoraSettings
from freewheel.config.sections.workers import EngineSettings
from freewheel.errors import InputError
from freewheel.model.policy import Policy
from freewheel.runtime.worker import WorkerDied
from freewheel.weight_sync.checksums import checksums_in
from freewheel.weight_sync.snapshot_pool import SnapshotPool
from freewheel.workers.api import EngineApi, TrainerApi
from freewheel.workers.specs import EngineSpec

from support.faulty_proxy import STALE_TENSOR
from support.faulty_servers import FaultyServer, shared_server
from support.models import CPU, branching_traces, make_record, save_model
from support.runs import RunFiles, Traps, freewheel, write_recipe
from support.workers import ON_CPU

LORA = LoraSettings(rank=8)
IN_BF16 = replace(ON_CPU, dtype="bfloat16")
IGNORES_WEIGHTS = "ignores:update_weights_from_disk"


class Pair:
    """A trainer with the default learning rate, and one engine."""

    def __init__(self, harness, model, folder, settings, place=ON_CPU, lora=None, ranks=1, lr=1e-6):
        self.harness = harness
        self.pool = SnapshotPool(folder / "weights")
        self.versions = itertools.count()
        self.trainer = harness.start_trainer(model, ranks, {"name": "grpo"}, {"lr": lr}, lora=lora)
        self.engine = harness.start_engine(model, EngineSpec(settings, 100, 0, lora), place)

    def close(self):
        self.pool.close()

    def step(self, rewards=(1.0, 0.0)):
        traces = branching_traces()
        self.harness.step(self.trainer, make_record(traces, [*rewards] * 4), traces)

    def offer(self, transport="disk"):
        offering = self.harness.offer(self.trainer, self.engine, next(self.versions), transport, self.pool)
        return self.harness.run(offering)[0]

    def load(self, snapshot):
        self.harness.call(self.engine, EngineApi.load, snapshot)

    def sync(self):
        self.load(self.offer())

    def step_and_sync(self):
        self.step()
        self.sync()


def test_a_checksum_sees_one_value_of_any_row_and_rows_that_are_swapped(model):
    policy = Policy(model, CPU, torch.float32)
    for name, parameter in policy.trainable.items():
        before = checksums_in(policy, torch.float32)
        last_row = parameter.data.view(len(parameter), -1)[-1]
        last_row[0] = last_row[0].nextafter(torch.tensor(9.0))
        after = checksums_in(policy, torch.float32)
        assert [other for other in before if before[other] != after[other]] == [name]
        parameter.data[[0, -1]] = parameter.data[[-1, 0]]
        assert checksums_in(policy, torch.float32)[name] != after[name]


@pytest.mark.long
def test_negative_zeros_that_a_sharded_trainer_broadcasts_raise_no_alarm(harness, model, tmp_path):
    """Weights that were once quantised are full of them."""
    folder = shutil.copytree(model, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights[STALE_TENSOR][:, 0] = -0.0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    trainer = harness.start_trainer(folder, 2, broadcast=EngineSettings())
    engine = harness.start_engine(folder, EngineSpec(EngineSettings(), 100, 0))
    harness.run(harness.connect_broadcast(trainer, engine))
    harness.run(harness.sync(trainer, engine, 0, "broadcast", SnapshotPool(tmp_path / "weights")))
    assert not engine.is_dead


@pytest.mark.long
@pytest.mark.parametrize("mesh", [{"expert_parallel": 2}, {"replicas": 2}, {}], ids=str)
def test_checksums_are_the_same_under_any_mesh(harness, tmp_path, mesh):
    model = save_model(tmp_path, "qwen3_moe", num_experts=6, num_experts_per_tok=2, moe_intermediate_size=8)
    checksums = harness.run(harness.start_trainer(model, 4, settings=mesh).checksums)
    policy = Policy(model, CPU, torch.float32)
    assert checksums.sent == checksums_in(policy, torch.float32)
    assert checksums.rounded == checksums.at_start == checksums_in(policy, torch.bfloat16)


def test_an_embedded_engine_in_bf16_finds_one_tensor_that_is_one_small_step_old(harness, model, tmp_path):
    with closing(Pair(harness, model, tmp_path, EngineSettings(), IN_BF16)) as pair:
        first = pair.offer()
        pair.load(first)
        pair.step()
        pair.load(pair.offer("memory"))
        snapshot = pair.offer()
        file = Path(snapshot.path, "model.safetensors")
        old = load_file(Path(first.path, "model.safetensors"))[STALE_TENSOR]
        save_file(load_file(file) | {STALE_TENSOR: old}, file, {"format": "pt"})
        with pytest.raises(WorkerDied, match=f"1 of its 24 tensors are not the trainer's: {STALE_TENSOR}"):
            pair.load(snapshot)


@pytest.mark.long
def test_a_run_whose_engine_keeps_ignoring_weights_stops_and_says_so(model, tmp_path):
    traps = Traps(tmp_path)
    traps.arm("unread-weights")
    recipe = write_recipe(
        tmp_path,
        model={"name": str(model)},
        run={"steps": 100},
        trainer={"lr": 1e-6},
        algorithm={"name": "reinforce++"},
        schedule={"mode": "async"},
        health={"max_restarts": 1},
        check={"enabled": False},
    )
    error = freewheel("train", recipe, status=1, env=traps.environment).stderr
    assert "tensors are not the trainer's" in error and "health.max_restarts" in error
    assert len(RunFiles(tmp_path / "run").steps) <= 3


@pytest.fixture(scope="module")
def upstream(model, tmp_path_factory):
    with shared_server(tmp_path_factory.mktemp("server"), model) as port:
        yield port


@pytest.fixture(scope="module")
def lora_upstream(model, tmp_path_factory):
    flags = ["--enable-lora", "--max-lora-rank", "8"]
    with shared_server(tmp_path_factory.mktemp("server"), model, *flags) as port:
        yield port


@pytest.fixture
def server(upstream, model, tmp_path):
    return FaultyServer(tmp_path, model, upstream)


def launched(server, **settings):
    return EngineSettings(kind="sglang", program=str(server.program), **settings)


@pytest.fixture
def pair(harness, model, tmp_path, server):
    return Pair(harness, model, tmp_path, launched(server))


@pytest.mark.long
def test_a_server_that_stops_taking_weights_is_found_within_two_syncs(pair, server):
    pair.sync()
    for _ in range(3):
        pair.step_and_sync()
    server.misbehave(IGNORES_WEIGHTS)
    with pytest.raises(
        WorkerDied, match=r"accepted the weights of step [45], but none of its tensors changed"
    ):
        pair.step_and_sync()
        pair.step_and_sync()


@pytest.mark.long
def test_a_launched_server_is_found_at_its_very_first_sync(pair, server):
    server.misbehave(IGNORES_WEIGHTS)
    with pytest.raises(WorkerDied, match="none of its tensors changed"):
        pair.step_and_sync()


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "finding"),
    [("keeps_one_tensor", f"kept its old {STALE_TENSOR}. "), (f"{IGNORES_WEIGHTS} jitters", "none of its")],
)
def test_a_server_whose_log_probabilities_move_is_found_by_its_checksums(pair, server, fault, finding):
    server.misbehave(fault)
    pair.sync()
    with pytest.raises(WorkerDied, match=finding):
        pair.step_and_sync()


@pytest.mark.long
@pytest.mark.parametrize("lr", [0.0, 1e-12, 1e-9, 1e-8, 1e-7, 1e-6])
@pytest.mark.parametrize("verify_sync", ["auto", "full"])
def test_steps_too_small_to_see_raise_no_alarm(harness, model, tmp_path, server, lr, verify_sync):
    pair = Pair(harness, model, tmp_path, launched(server, verify_sync=verify_sync), lr=lr)
    pair.sync()
    pair.step(rewards=(1.0, 1.0))  # no gradient
    pair.sync()
    assert (server.calls("generate"), server.calls("weights_checker")) == (1, 1)
    for _ in range(3):
        pair.step_and_sync()
    assert not pair.engine.is_dead


@pytest.mark.long
def test_an_attached_server_that_keeps_its_weights_ends_the_run(harness, model, tmp_path, server):
    server.misbehave(IGNORES_WEIGHTS)
    with server.running() as url:
        settings = EngineSettings(kind="sglang", urls=[url])
        place = replace(ON_CPU, url=url)
        pair = Pair(harness, model, tmp_path, settings, place)
        pair.sync()
        with pytest.raises(InputError, match=f"{url} can't be used.*none of its tensors changed. Restart it"):
            pair.step_and_sync()
        # An evaluation is tried again, and the first sync of its new worker would only set a baseline.
        with pytest.raises(InputError, match="kept its old weights in an earlier sync"):
            harness.start_engine(model, EngineSpec(settings, 100, 0), place)


@pytest.mark.long
def test_a_server_that_quantises_is_accused_only_if_it_takes_nothing(harness, model, tmp_path, server):
    server.misbehave("quantises")
    pair = Pair(harness, model, tmp_path, launched(server, verify_sync="full"))
    pair.sync()
    for _ in range(3):
        pair.step_and_sync()
    server.misbehave("quantises", IGNORES_WEIGHTS)
    with pytest.raises(WorkerDied, match="step 4, but none of its tensors changed"):
        pair.step_and_sync()


@pytest.mark.long
def test_a_server_does_not_hash_its_weights_while_a_broadcast_waits_for_it(harness, model, tmp_path, server):
    """That may take longer than `engine.timeout`, and a replacement would then fail in the same way."""
    settings = launched(server)
    trainer = harness.start_trainer(model, 1, broadcast=settings)
    harness.call(trainer, TrainerApi.add_noise, 0.1)  # as in a resumed run
    engine = harness.start_engine(model, EngineSpec(settings, 100, 0, broadcast=True))
    harness.run(harness.connect_broadcast(trainer, engine))
    assert server.calls("weights_checker") == 1
    harness.run(harness.sync(trainer, engine, 5, "broadcast", SnapshotPool(tmp_path / "weights")))
    assert server.calls("weights_checker") == 2


@pytest.mark.long
@pytest.mark.parametrize("fault", ["lacks", "refuses"])
def test_a_server_without_checksums_is_refused_unless_verifying_is_off(
    harness, model, tmp_path, server, pair, fault
):
    server.misbehave(f"{fault}:weights_checker")
    with pytest.raises(InputError, match='set verify_sync = "off"'):
        pair.sync()
    Pair(harness, model, tmp_path, launched(server, verify_sync="off")).step_and_sync()
    assert server.calls("weights_checker") == 1


@pytest.mark.long
def test_faint_adapters_on_a_nondeterministic_server_raise_no_alarm(harness, model, tmp_path, lora_upstream):
    server = FaultyServer(tmp_path, model, lora_upstream, has_lora=True)
    server.misbehave("jitters")
    pair = Pair(harness, model, tmp_path, launched(server), lora=LoraSettings(rank=8, alpha=0.01))
    pair.sync()
    assert server.calls("load_lora_adapter") == 3 and not pair.engine.is_dead


@pytest.mark.long
@pytest.mark.parametrize("noise", ["", "jitters"])
@pytest.mark.parametrize("lr", [1e-12, 1e-6])
def test_a_server_that_ignores_new_adapters_is_found(harness, model, tmp_path, lora_upstream, noise, lr):
    server = FaultyServer(tmp_path, model, lora_upstream, has_lora=True)
    server.misbehave(noise)
    settings = launched(server, verify_sync="full" if noise else "auto")
    pair = Pair(harness, model, tmp_path, settings, lora=LORA, lr=lr)
    pair.sync()
    pair.step_and_sync()
    pair.step_and_sync()
    server.misbehave(noise, "keeps_adapter")
    with pytest.raises(WorkerDied, match="samples the same whichever one it is given"):
        pair.step_and_sync()  # this is the one that it keeps
        pair.step_and_sync()
