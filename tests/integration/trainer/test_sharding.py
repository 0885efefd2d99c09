"""Real ranks over gloo, against one process."""

import random
from contextlib import closing

import psutil
import pytest
import torch
from pytest import approx

from freewheel.config.sections.model import LoraSettings
from freewheel.config.sections.workers import EngineSettings
from freewheel.engines.protocol import Request
from freewheel.engines.remote import WorkerEngine
from freewheel.errors import InputError
from freewheel.model.stored import map_tensors
from freewheel.runtime.worker import WorkerDied
from freewheel.trainer.packing import Pack
from freewheel.trainer.plan import partition_micro_batches
from freewheel.weight_sync.snapshot_pool import SnapshotPool
from freewheel.workers.placement import WorkerPlacement
from freewheel.workers.specs import EngineSpec

from support.models import branching_traces, make_record, plain_model, random_tokens, save_model, trace_of
from support.workers import ON_CPU

REWARDS, GROUPS = [1.0, 0.0, 0.5, 0.0, 1.0, 0.0, 0.25, 1.0], [0, 0, 0, 0, 1, 1, 1, 1]
FILES = ("model", "adapter_model", "optimizer", "average", "value_head")
MIXTURE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


def contents(folder):
    found = {file: map_tensors(folder, f"{file}.safetensors") for file in FILES}
    return {f"{file}/{name}": tensor for file, tensors in found.items() for name, tensor in tensors.items()}


def assert_alike(ours, theirs):
    """Adam blows the rounding of a gradient near zero up, so each tensor is judged as a whole."""
    ours, theirs = contents(ours), contents(theirs)
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        assert (ours[name] - expected).norm() <= 2e-4 * expected.norm(), name


def records(traces, ranks, steps=2):
    """Two updates a step, so that the proximal policy and the average matter."""
    halves = [[0, 1, 2, 3], [4, 5, 6, 7]]
    updates = [partition_micro_batches(traces, half, GROUPS, 48, ranks) for half in halves]
    return [
        make_record(traces, REWARDS, GROUPS, step=step, updates=updates, minibatches=halves, probe=(3, 0))
        for step in range(1, steps + 1)
    ]


def train(harness, folder, ranks, destination, *arguments, **job):
    traces = branching_traces()
    traces[7].append(trace_of(random_tokens(5, 9), random_tokens(3, 10)))  # an episode that ranks may split
    team = harness.start_trainer(folder, ranks, *arguments, **job)
    return [harness.step(team, record, traces) for record in records(traces, ranks)], harness.checkpoint(
        team, destination
    )


@pytest.mark.parametrize(
    ("kind", "ranks", "algorithm", "settings", "lora"),
    [
        ("qwen3", 2, {"name": "ppo", "critic_warmup_steps": 1}, {}, None),
        ("llama", 2, {"name": "grpo", "kl_weight": 0.1}, {"activation_checkpointing": True}, None),
        ("qwen3", 2, {"name": "ppo-ewma"}, {}, None),
        ("llama", 3, {"name": "m2po"}, {"optimizer": "muon"}, None),
        ("qwen3_moe", 2, {"name": "grpo"}, {"optimizer": "muon", "routing_replay": False}, None),
        ("qwen3", 2, {"name": "ppo-ewma", "kl_weight": 0.1}, {}, LoraSettings(rank=3)),
    ],
    ids=["ppo", "grpo", "ppo-ewma", "m2po-muon", "experts", "lora"],
)
def test_ranks_give_the_single_process_update(
    harness, model_folders, tmp_path, kind, ranks, algorithm, settings, lora
):
    folder = model_folders.get(kind) or save_model(tmp_path / "start", kind, **MIXTURE)
    settings |= {"lr": 1e-3, "muon_lr": 1e-3}
    expected, alone = train(harness, folder, 1, tmp_path / "alone", algorithm, settings, lora=lora)
    results, sharded = train(harness, folder, ranks, tmp_path / "sharded", algorithm, settings, lora=lora)
    assert_alike(sharded, alone)
    for ours, theirs in zip(results, expected, strict=True):
        # Splitting a group undoes some sharing, and a shared token's expert is counted once.
        names = [name for name in theirs.metrics if not name.startswith("expert")]
        assert ours.metrics.keys() == theirs.metrics.keys() and ours.applied_updates == 2
        assert [ours.metrics[name] for name in names] == approx(
            [theirs.metrics[name] for name in names], rel=1e-3, abs=1e-5
        )
        assert ours.probe_logprobs == approx(theirs.probe_logprobs, abs=1e-4) and ours.probe_logprobs
    if not lora:
        before, after = plain_model(folder).state_dict(), plain_model(sharded).state_dict()
        assert not any(torch.equal(before[name], after[name]) for name in before)


def test_ranks_with_five_one_and_no_micro_batches_give_the_single_process_gradient(harness, model, tmp_path):
    traces = branching_traces()
    first, second = [[(0, 0)], [(1, 0)], [(2, 0)], [(3, 0), (4, 0)], [(5, 0)]], [(6, 0), (7, 0)]
    rounds = [names for index, own in enumerate(first) for names in (own, [] if index else second, [])]
    gradients = []
    for ranks, update in ((1, [[(episode, 0) for episode in range(8)]]), (3, rounds)):
        team = harness.start_trainer(model, ranks, {"name": "ppo"}, {"max_grad_norm": 1e9, "beta1": 0.0})
        harness.step(team, make_record(traces, REWARDS, GROUPS, updates=[update]), traces)
        state = contents(harness.checkpoint(team, tmp_path / str(ranks)))
        gradients.append({name: tensor for name, tensor in state.items() if name.endswith("exp_avg")})
    assert gradients[0].keys() == gradients[1].keys() and len(gradients[0]) == 25
    for name, expected in gradients[0].items():
        assert expected.any() and torch.allclose(gradients[1][name], expected, atol=1e-5), name


def test_a_checkpoint_resumes_with_any_number_of_ranks(harness, model, tmp_path):
    algorithm, traces = {"name": "ppo-ewma", "advantage": "gae"}, branching_traces()
    first, second = records(traces, 2)
    team = harness.start_trainer(model, 2, algorithm, {"lr": 1e-3})
    harness.step(team, first, traces)
    saved = harness.checkpoint(team, tmp_path / "saved")
    harness.step(team, second, traces)
    expected = harness.checkpoint(team, tmp_path / "expected")
    sizes = [file.stat().st_size for file in saved.glob("optimizer-*")]
    assert len(sizes) == 2 and min(sizes) > 0.8 * max(sizes)
    for ranks in (1, 2, 3):
        team = harness.start_trainer(saved, ranks, algorithm, {"lr": 1e-3})
        harness.call(team, "restore", saved)
        harness.step(team, second, traces)
        assert_alike(harness.checkpoint(team, tmp_path / str(ranks)), expected)
    again = contents(tmp_path / "2")
    assert all(torch.equal(again[name], tensor) for name, tensor in contents(expected).items())


def test_bf16_ranks_stay_near_one_process(harness, model):
    traces, place = branching_traces(), WorkerPlacement("cpu", "bfloat16", 1)
    alone, sharded = (
        harness.step(
            harness.start_trainer(model, ranks, {"name": "ppo"}, places=[place] * ranks),
            records(traces, ranks)[0],
            traces,
        )
        for ranks in (1, 2)
    )
    assert sharded.metrics["grad_norm"] == approx(alone.metrics["grad_norm"], rel=0.1)


@pytest.mark.parametrize("lora", [None, LoraSettings(rank=3)], ids=["whole", "lora"])
def test_each_lent_rank_generates_as_an_engine_with_the_same_weights_does(harness, model, tmp_path, lora):
    traces, job = branching_traces(), EngineSpec(EngineSettings(), 100, 0, lora)
    team, engine = (
        harness.start_trainer(model, 2, {"name": "grpo"}, engine=job, lora=lora),
        harness.start_engine(model, job),
    )
    request, seen = Request(random_tokens(9, 0), 6, 0.0, frozenset()), []
    with closing(SnapshotPool(tmp_path)) as pool:
        for record in records(traces, 2):
            harness.step(team, record, traces)
            harness.run(harness.sync(team, engine, record.step, "memory", pool))
            harness.call(team, "lend", record.step)
            expected, *lent = (
                harness.run(WorkerEngine(each).generate(request)) for each in (engine, *team.ranks)
            )
            for each in lent:
                assert (each.tokens, each.versions) == (expected.tokens, [record.step] * 6)
                assert each.logprobs == approx(expected.logprobs, abs=1e-5)
            assert min(harness.call(team, "reclaim")) > 0
            seen.append(expected.logprobs)
    assert seen[0] != approx(seen[1], abs=1e-3)


def test_lending_is_refused_when_a_copy_does_not_fit(harness, model):
    with pytest.raises(
        InputError, match=r'A lent rank needs .* GB for a whole copy.*schedule\.mode = "async"'
    ):
        harness.start_trainer(model, 2, engine=EngineSpec(EngineSettings(), 100, 0), lent_share=1e-9)


def test_ranks_listen_only_on_loopback_and_die_together(harness, model):
    team = harness.start_trainer(model, 2)
    listening = [
        each.laddr.ip
        for member in team.ranks
        for each in psutil.Process(member.pid).net_connections()
        if each.status == "LISTEN"
    ]
    assert listening and set(listening) == {"127.0.0.1"}
    psutil.Process(team.ranks[1].pid).kill()
    traces = branching_traces()
    with pytest.raises(WorkerDied):
        harness.step(team, make_record(traces, REWARDS), traces)
    assert all(member.death.done() for member in team.ranks)


@pytest.mark.long
def test_no_rank_ever_holds_the_whole_model(harness, tmp_path):
    wide = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 32}
    folder = save_model(tmp_path, "llama", **wide)
    team = harness.start_trainer(folder, 4, places=[ON_CPU] * 4)
    for member in team.ranks:
        # The allocator keeps what is freed, so this is also the most that it has held.
        own = sum(each.private_dirty for each in psutil.Process(member.pid).memory_maps())
        assert own < 0.6 * (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize("seed", range(20))
def test_ranks_get_equal_work_and_groups_stay_whole_when_they_can(seed):
    chance = random.Random(seed)
    ranks, count = chance.randint(2, 6), chance.choice([1, 3, 40])
    groups = [group for group in range(count) for _ in range(24 if count < 40 else 4)]
    traces = [
        [trace_of(random_tokens(30, group), random_tokens(chance.randint(20, 60), 1000 + episode))]
        for episode, group in enumerate(groups)
    ]
    dealt = partition_micro_batches(traces, range(len(traces)), groups, 400, ranks)
    assert sorted(name for names in dealt for name in names) == [(each, 0) for each in range(len(traces))]
    hands = [[name for names in dealt[rank::ranks] for name in names] for rank in range(ranks)]
    loads = [len(Pack({name: traces[name[0]][0] for name in hand}, "cpu").tokens_T) for hand in hands]
    assert max(loads) <= 1.12 * sum(loads) / ranks
    if count == 40:
        assert sum(len({groups[episode] for episode, _ in hand}) for hand in hands) == count
