"""Context parallelism, expert parallelism and replicas on real ranks over gloo, against one process."""

from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import pytest
import torch
from pytest import approx

from freewheel.config.sections.model import LoraSettings
from freewheel.config.sections.vision import VisionSettings
from freewheel.config.sections.workers import EngineSettings
from freewheel.engines.protocol import Request
from freewheel.engines.remote import WorkerEngine
from freewheel.runtime.group import ClientGroup
from freewheel.vision.intake import read_image
from freewheel.weight_sync.snapshot_pool import SnapshotPool
from freewheel.workers.api import TrainerApi
from freewheel.workers.specs import EngineSpec

from support.families import FAMILIES, MIXTURES, PLAIN
from support.layouts import RANK, Job, RankService, add_routes, assert_alike, contents, records
from support.models import branching_traces, plain_model, random_tokens, save_model, trace_of, worst_gap
from support.pictures import picture
from support.runs import RunFiles, freewheel, write_recipe
from support.vision import KINDS, image_tokens, save_vision_model

pytestmark = pytest.mark.long
MODELS = {
    "dense": ("qwen3", {"tie_word_embeddings": True}),
    "windowed": ("ministral", FAMILIES["ministral"]),
    "moe": ("qwen3_moe", MIXTURES["qwen3_moe"]),
    # On four ranks, two get two heads each and two get one. The second rank's share no key head.
    "six heads": ("llama", {"num_attention_heads": 6, "hidden_size": 48}),
    **{kind: (kind, settings) for kind, settings in FAMILIES.items()},
    **{f"{kind} experts": (kind, settings) for kind, settings in MIXTURES.items()},
}
PPO = {"name": "ppo"}
GRPO = {"name": "grpo"}
CHECKPOINTING = {"activation_checkpointing": True}


def layout(workers, replicas=1, context=1, experts=1):
    return {"workers": workers, "replicas": replicas, "context_parallel": context, "expert_parallel": experts}


def name_of(value):
    if isinstance(value, dict):
        return ",".join(f"{key}={item}" for key, item in value.items() if item != 1 or item is True)
    return None


def every_layout(has_experts):
    """All that two and four ranks allow."""
    for workers, replicas, context, experts in product((2, 4), *[(1, 2, 4)] * 3):
        if max(context, replicas * experts) <= workers and (has_experts or experts == 1):
            yield layout(workers, replicas, context, experts)


@pytest.fixture(scope="module", autouse=True)
def workers_can_import_the_tests():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
        yield


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def folder_of(name):
        kind, settings = MODELS[name]
        return save_model(tmp_path_factory.mktemp("model"), kind, **settings)

    return folder_of


@pytest.fixture(scope="module")
def run_on_ranks(module_harness):
    """Two ranks and four are each started once, and again only if a test has killed them."""
    groups = {}

    async def start(count):
        runtime = module_harness.runtime
        address = await runtime.reserve_address("")
        return ClientGroup([await runtime.start("rank", RANK(rank, count, address)) for rank in range(count)])

    def run_on_ranks(job, destination, keys):
        count = keys["workers"]
        if count not in groups or groups[count].is_dead:
            groups[count] = module_harness.run(start(count))
        axes = {key: value for key, value in keys.items() if key != "workers"}
        first, *others = module_harness.call(groups[count], RankService.run, job, destination, axes)
        assert others == [first] * (count - 1)
        return first

    return run_on_ranks


@pytest.fixture
def assert_matches_one_process(run_on_ranks, tmp_path):
    def check(job, keys):
        expected = job.run(tmp_path / "alone")
        result = run_on_ranks(job, tmp_path / "ranks", keys)
        assert result.applied_updates == 2
        assert_alike(tmp_path / "ranks", tmp_path / "alone")
        assert result.probe_logprobs and result.probe_logprobs == approx(expected.probe_logprobs, abs=1e-4)
        assert result.metrics.keys() == expected.metrics.keys()
        names = list(expected.metrics)
        if keys["workers"] == keys["context_parallel"]:
            assert result.packed_tokens == expected.packed_tokens
        else:  # splitting a group undoes some sharing, and a shared token's experts are counted once
            names = [name for name in names if not name.startswith(("expert", "route"))]
        for name in names:
            assert result.metrics[name] == approx(expected.metrics[name], rel=1e-3, abs=1e-5), name
        return result

    return check


def batch(name="dense"):
    """With a sequence of fewer tokens than there are ranks, and for `moe` with routes to replay."""
    traces = branching_traces()
    traces[7].append(trace_of([9], random_tokens(2, 10)))
    return add_routes(traces, layers=2) if name == "moe" else traces


@pytest.mark.parametrize(
    ("name", "algorithm", "keys", "settings"),
    [
        ("six heads", PPO, layout(4, context=4), {}),
        ("moe", PPO, layout(4, context=2, experts=2), CHECKPOINTING),
        ("moe", GRPO, layout(2, context=2, experts=2), {"optimizer": "muon"}),
        *(
            (name, algorithm, keys, {})
            for name, algorithm in product(("dense", "windowed", "moe"), (PPO, GRPO))
            for keys in every_layout(has_experts=name == "moe")
        ),
        *((kind, GRPO, layout(2, context=2), CHECKPOINTING) for kind in FAMILIES),
        *((f"{kind} experts", GRPO, layout(2, context=2, experts=2), {}) for kind in MIXTURES),
        ("gpt_oss experts", PPO, layout(4, context=4, experts=2), {"optimizer": "muon"}),
        ("qwen3_5_text", PPO, layout(4, context=4), {"optimizer": "muon"}),
        ("moe", {"name": "ppo", "critic_warmup_steps": 1}, layout(4, context=2, experts=4), {}),
        ("moe", {"name": "m2po", "entropy_bonus": 0.1}, layout(4, replicas=2, context=2, experts=2), {}),
        ("moe", {"name": "gspo", "kl_weight": 0.1}, layout(4, context=2, experts=2), {}),
    ],
    ids=name_of,
)
def test_a_mesh_gives_the_single_process_update(
    assert_matches_one_process, folder_of, name, algorithm, keys, settings
):
    result = assert_matches_one_process(Job(folder_of(name), batch(name), algorithm, settings), keys)
    if name == "moe" and "critic_warmup_steps" not in algorithm:
        assert result.metrics["route_disagreement"] > 0.5


def test_adapters_train_beside_split_experts_against_a_dense_reference(assert_matches_one_process, folder_of):
    algorithm = GRPO | {"kl_weight": 0.1, "reference": str(folder_of("dense"))}
    job = Job(folder_of("moe"), batch("moe"), algorithm, lora=LoraSettings(rank=3))
    assert assert_matches_one_process(job, layout(4, context=2, experts=2)).metrics["reference_kl"] > 0.1


def test_two_experts_can_be_split_over_four_ranks(assert_matches_one_process, tmp_path):
    """Each is then on two ranks, of which one has an empty shard."""
    folder = save_model(tmp_path / "model", "qwen3_moe", **MIXTURES["qwen3_moe"] | {"num_experts": 2})
    assert_matches_one_process(Job(folder, batch(), GRPO, {"optimizer": "muon"}), layout(4, experts=2))


@pytest.mark.parametrize("distills", [False, True])
def test_a_split_pass_covers_the_samplers_supports(assert_matches_one_process, folder_of, distills):
    traces = batch()
    for trace in (trace for episode in traces for trace in episode):
        for token, is_action in zip(trace.tokens, trace.action_mask, strict=True):
            if is_action:
                trace.support_sizes.append(3)
                trace.supports.extend([token, 1, 2])
                if distills:
                    trace.teacher_logprobs.append(-1.0)
                    trace.teacher_support_logprobs.extend([-1.0, -2.0, -3.0])
    algorithm = PPO | {"distill_loss": "top-k"} if distills else PPO
    assert_matches_one_process(Job(folder_of("dense"), traces, algorithm), layout(4, context=4))


@pytest.mark.parametrize(("kind", "trains_tower"), [*product(KINDS, [False]), (next(iter(KINDS)), True)])
def test_ranks_may_share_an_images_tokens(assert_matches_one_process, tmp_path, kind, trains_tower):
    folder = save_vision_model(tmp_path / "model", kind)
    image = read_image(picture(0, 40, 24))
    prompt = [5, 6, *image_tokens(folder, image), 7]
    traces = [[trace_of(prompt, random_tokens(3 + episode, episode))] for episode in range(8)]
    for (trace,) in traces:
        trace.images = [image]
    job = Job(folder, traces, GRPO, vision=VisionSettings(train_tower=trains_tower))
    assert_matches_one_process(job, layout(2, context=2))


def test_a_mesh_in_bf16_stays_near_one_process(run_on_ranks, folder_of, tmp_path):
    job = Job(folder_of("moe"), batch("moe"), PPO, dtype=torch.bfloat16)
    result = run_on_ranks(job, tmp_path / "ranks", layout(4, context=2, experts=2))
    assert result.metrics["grad_norm"] == approx(job.run(tmp_path / "alone").metrics["grad_norm"], rel=0.1)


def test_a_checkpoint_resumes_under_any_mesh(run_on_ranks, folder_of, tmp_path):
    """Each step starts from what another mesh saved, and was planned for yet another."""
    job = Job(folder_of("moe"), batch("moe"), {"name": "ppo-ewma", "advantage": "gae"}, planned_for=3)
    job.run(tmp_path / "0")
    layouts = [
        layout(4, context=2, experts=2),
        layout(4, replicas=2, experts=2),
        layout(2),
        layout(4, experts=4),
    ]
    for step, keys in enumerate(layouts, start=1):
        resumed = replace(job, checkpoint=tmp_path / str(step - 1))
        run_on_ranks(resumed, tmp_path / str(step), keys)
        resumed.run(tmp_path / f"{step} alone")
        assert_alike(tmp_path / str(step), tmp_path / f"{step} alone")
        assert contents(tmp_path / str(step))["optimizer/0.0.step"] == 2 * (step + 1)


@pytest.mark.parametrize(
    ("kind", "settings", "axes", "message"),
    [
        ("llama", {"num_attention_heads": 1, "num_key_value_heads": 1}, {"context": 2}, "attention layers"),
        ("llama", {}, {"experts": 2}, "LlamaForCausalLM can't be split that way, since it has no experts"),
        ("qwen3_moe", MIXTURES["qwen3_moe"] | {"num_experts": 5}, {"experts": 2}, "its 5 experts"),
        ("bloom", PLAIN["bloom"], {"context": 2}, "BloomForCausalLM can't split a sequence, since none"),
        (
            "llama4_text",
            FAMILIES["llama4_text"] | {"moe_layers": [0], "num_local_experts": 2},
            {"experts": 2},
            "no plan for sending tokens to its layers.0.feed_forward.experts",
        ),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            {"context": 2},
            "its 'dynamic' rotary embeddings",
        ),
        (
            "qwen3_5_text",
            FAMILIES["qwen3_5_text"] | {"linear_num_key_heads": 1, "linear_num_value_heads": 1},
            {"context": 2},
            "recurrent layers",
        ),
    ],
    ids=["heads", "dense", "uneven", "plain", "no plan", "rope", "recurrent heads"],
)
def test_what_a_mesh_does_not_cover_is_refused_by_name(run_on_ranks, tmp_path, kind, settings, axes, message):
    job = Job(save_model(tmp_path / "model", kind, **settings), batch(), GRPO)
    refusal = run_on_ranks(job, tmp_path / "ranks", layout(2, **axes))
    assert refusal.startswith("trainer.context_parallel" if "context" in axes else "trainer.expert_parallel")
    assert message in refusal


@pytest.mark.parametrize(
    "keys", [layout(4, context=2, experts=2), layout(4, replicas=2, experts=2)], ids=name_of
)
def test_split_experts_reach_an_engine_by_every_transport(harness, folder_of, tmp_path, keys):
    folder = folder_of("moe")
    spec = EngineSpec(EngineSettings(bucket_mb=0.05), 100, 0)
    trainer = harness.start_trainer(folder, 4, GRPO, keys, broadcast=spec.settings, engine=spec)
    engine = harness.start_engine(folder, spec)
    harness.run(harness.connect_broadcast(trainer, engine, rank=3))
    traces = batch("moe")
    prompt = random_tokens(30, 0)
    request = Request(prompt, 6, 1.0, frozenset())
    with closing(SnapshotPool(tmp_path / "weights")) as pool:
        for record, transport in zip(records(traces, 2, 3), ("broadcast", "disk", "memory"), strict=True):
            harness.step(trainer, record, traces)
            harness.run(harness.sync(trainer, engine, record.step, transport, pool))
            completion = harness.run(WorkerEngine(engine).generate(request))
            by_rank = harness.call(trainer, TrainerApi.logprobs, completion.as_trace(prompt), 1.0)
            assert by_rank == [approx(completion.logprobs, abs=1e-4)] * 4, transport
            assert worst_gap(plain_model(folder), [prompt], [completion]) > 0.1
    harness.call(trainer, TrainerApi.start_generating, 3)
    colocated = harness.run(WorkerEngine(trainer.ranks[2]).generate(request))
    saved = harness.checkpoint(trainer, tmp_path / "saved")
    assert worst_gap(plain_model(saved), [prompt] * 2, [completion, colocated]) < 1e-4


def test_a_run_goes_on_after_each_change_of_its_mesh(tmp_path):
    stops = [2, *range(100, 130)]
    folder = save_model(tmp_path / "model", "qwen3_moe", eos_token_id=stops, **MIXTURES["qwen3_moe"])
    recipe = write_recipe(
        tmp_path,
        model={"name": str(folder)},
        run={"steps": 2},
        algorithm=PPO,
        trainer=layout(2, context=2) | {"threads": 1},
        tools={"workers": 0},
        check={"enabled": False},
    )
    run = RunFiles(tmp_path / "run")
    freewheel("train", recipe)
    refused = freewheel("resume", run.path, "trainer.workers=1", "run.steps=4", status=2)
    assert "must be a multiple of context_parallel" in refused.stderr
    for steps, keys in ((4, layout(4, replicas=2, context=2, experts=2)), (6, layout(1))):
        overrides = [f"trainer.{key}={value}" for key, value in keys.items()]
        freewheel("resume", run.path, *overrides, f"run.steps={steps}")
    run.assert_each_step_was_done_once()
    assert len(run.steps) == 6 and all(step["train/grad_norm"] > 0 for step in run.steps)
    assert run.worst_mismatch < 1e-6 and not run.events("restart")
