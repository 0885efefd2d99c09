"""`freewheel check --cluster` passes healthy layouts, and names each fault that is planted in one."""

import httpx2
import pytest

from freewheel.network import LOOPBACK

from support.faulty_proxy import STALE_TENSOR
from support.faulty_servers import FaultyServer, shared_server
from support.models import save_model
from support.rehearsals import Rehearsal, only_failure, with_status
from support.runs import freewheel, in_background, write_recipe
from support.waiting import eventually
from support.workers import stand_in_program

IGNORES_WEIGHTS = "ignores:update_weights_from_disk"
EVALUATION = [{"name": "val", "source": "toy"}]


@pytest.fixture
def rehearsal(tmp_path, model):
    return Rehearsal(tmp_path, model)


@pytest.fixture(scope="module")
def upstream(model, tmp_path_factory):
    with shared_server(tmp_path_factory.mktemp("server"), model) as port:
        yield port


@pytest.fixture
def server(upstream, model, tmp_path):
    return FaultyServer(tmp_path, model, upstream)


def behind(server, **engine):
    """The recipe's sections, with the default learning rate. Only that one server generates."""
    launched = {} if "urls" in engine else {"program": str(server.program)}
    return {
        "engine": {"kind": "sglang", "workers": 1, **launched, **engine},
        "schedule": {"mode": "async"},
        "trainer": {"lr": 1e-6},
    }


def test_a_healthy_layout_passes_every_link(rehearsal):
    links = rehearsal.run(trainer={"micro_batch_tokens": 256}, eval=EVALUATION, schedule={"mode": "hybrid"})
    assert list(links) == with_status(links, "ok")
    assert ", ".join(links) == (
        "run folder, start, versions, shared folder, ports, trainer, engines, weight sync, mismatch, "
        "changed weights, longest prompt, longest step, checkpoint"
    )
    assert links["longest step"]["seen"].startswith("episodes of 256 tokens")


@pytest.mark.long
def test_a_healthy_mesh_passes_on_each_axis(tmp_path):
    model = save_model(tmp_path / "model", "qwen3_moe", num_experts=4, num_experts_per_tok=2)
    links = Rehearsal(tmp_path, model).run(
        trainer={
            "workers": 4,
            "replicas": 2,
            "context_parallel": 2,
            "expert_parallel": 2,
            "devices": ["cpu"],
        },
        engine={"weights": "broadcast", "dtype": "bfloat16"},
        algorithm={"name": "ppo", "critic_warmup_steps": 2},
        rollout={"top_k": 20, "workers": 1},
        schedule={"mode": "hybrid"},
    )
    assert list(links) == with_status(links, "ok")
    axes = [name.removeprefix("collectives: ") for name in links if name.startswith("collectives")]
    assert "rollout workers" in links and axes == ["replicas", "shards", "context", "experts"]


@pytest.mark.long
def test_a_healthy_distillation_into_adapters_passes_with_no_engine_of_its_own(rehearsal, model):
    links = rehearsal.run(
        algorithm={"name": "distill", "teacher": str(model)},
        lora={"rank": 4},
        engine={"workers": 0},
        schedule={"mode": "sync"},
    )
    assert list(links) == with_status(links, "ok")


@pytest.mark.long
def test_a_healthy_colocated_server_with_adapters_passes(rehearsal, tmp_path):
    engine = {"kind": "sglang", "program": stand_in_program(tmp_path), "workers": 0}
    links = rehearsal.run(engine=engine, lora={"rank": 4}, schedule={"mode": "sync"})
    assert list(links) == with_status(links, "ok")
    assert links["changed weights"]["seen"].endswith("of the lent engine")


@pytest.mark.long
def test_an_attached_server_of_another_release_passes_and_gets_its_weights_back(rehearsal, server, upstream):
    def sampled():
        parameters = {"max_new_tokens": 8, "temperature": 0.0, "ignore_eos": True}
        body = {"rid": "a", "input_ids": [9, 8], "sampling_params": parameters, "return_logprob": True}
        reply = httpx2.post(f"http://{LOOPBACK}:{upstream}/generate", json=body, trust_env=False, timeout=60)
        return reply.json()["meta_info"]["output_token_logprobs"]

    before = sampled()
    server.misbehave("is_old")
    with server.running() as url:
        links = rehearsal.run(**behind(server, urls=[url], dtype="float32"))
    assert with_status(links, "warning") == ["server versions"] and not with_status(links, "failed")
    assert "runs SGLang 0.4.6" in links["server versions"]["seen"]
    assert links["servers restored"]["status"] == "ok" and sampled() == before


@pytest.mark.long
def test_a_mismatch_that_grows_with_the_noise_is_not_taken_for_old_weights(rehearsal, server):
    server.misbehave("rounds_badly")
    links = rehearsal.run(**behind(server), health={"max_mismatch": 0.02})
    assert list(links) == with_status(links, "ok")
    assert "KL is 0.01" in links["mismatch"]["seen"] and "KL is 0.05" in links["changed weights"]["seen"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "link", "words"),
    [
        (
            IGNORES_WEIGHTS,
            "changed weights",
            ["none of its tensors changed", "went by disk. Try engine.weights"],
        ),
        ("keeps_one_tensor", "changed weights", [f"kept its old {STALE_TENSOR}", "engine.flags"]),
        ("ignores:flush_cache", "changed weights", ["or its prefix cache", "--disable-radix-cache"]),
        ("ignores_temperature", "mismatch", ["from before the temperature", "engine.flags"]),
    ],
)
def test_a_faulty_server_is_found_and_the_trainer_is_still_tried(rehearsal, server, fault, link, words):
    server.misbehave(fault)
    links = rehearsal.run(**behind(server), rollout={"temperature": 0.7})
    assert all(word in only_failure(links, link) for word in words)
    assert links["longest prompt"]["status"] == "skipped" and links["checkpoint"]["status"] == "ok"


@pytest.mark.long
def test_a_server_that_ignores_weights_is_found_even_without_checksums(rehearsal, server):
    server.misbehave(IGNORES_WEIGHTS)
    with server.running() as url:
        links = rehearsal.run(**behind(server, urls=[url], verify_sync="off"))
    assert "allows 0.02. They agreed before the weights were changed" in only_failure(
        links, "changed weights"
    )
    assert "may hold weights with noise" in links["servers restored"]["seen"]


@pytest.mark.long
def test_an_embedded_engine_and_an_evaluator_that_ignore_weights_are_both_named(rehearsal):
    rehearsal.traps.arm("unread-weights")
    failure = only_failure(rehearsal.run(eval=EVALUATION), "changed weights")
    for name in ("engine", "evaluator"):
        assert f"The {name} failed. After a sync, 24 of its 24 tensors are not the trainer's" in failure


@pytest.mark.long
def test_a_server_that_nobody_started_is_found(rehearsal, port):
    url = f"http://{LOOPBACK}:{port}"
    links = rehearsal.run(**behind(None, urls=[url], timeout=10))
    assert f"No SGLang server answered at {url} within 10 s (engine.timeout)" in only_failure(
        links, "engines"
    )


@pytest.mark.long
def test_a_rank_that_hangs_in_one_axis_runs_into_the_deadline(rehearsal):
    rehearsal.traps.arm("collective-context")
    links = rehearsal.run("--timeout", "60", trainer={"workers": 2, "context_parallel": 2})
    failure = only_failure(links, "collectives: context")
    assert "within 60 s (--timeout). No answer came from trainer (pid" in failure
    assert "trainer.context_parallel" in failure
    assert links["collectives: shards"]["status"] == "ok" and links["checkpoint"]["status"] == "skipped"


@pytest.mark.long
def test_ranks_that_are_given_a_wrong_interface_are_found(rehearsal):
    links = rehearsal.run(environment={"GLOO_SOCKET_IFNAME": "nowhere0"}, trainer={"workers": 2})
    failure = only_failure(links, "trainer")
    assert "nowhere0" in failure and "GLOO_SOCKET_IFNAME" in failure


@pytest.mark.long
def test_a_trainer_that_has_memory_only_for_short_episodes_is_found(tmp_path):
    """One activation of the longest episode takes 4 GB, and a process may have 3."""
    shape = {"hidden_size": 8, "intermediate_size": 2**17, "num_hidden_layers": 1}
    model = save_model(tmp_path / "model", "qwen3", **shape)
    links = Rehearsal(tmp_path, model).run(
        wrapper=["prlimit", f"--data={3 * 10**9}"],
        rollout={"max_episode_tokens": 8192},
        engine={"prefill_tokens": 128, "cache_gb": 0.1},
        schedule={"mode": "async"},
    )
    failure = only_failure(links, "longest step")
    assert "allocate memory" in failure and "trainer.context_parallel" in failure


@pytest.mark.long
def test_storage_with_no_room_for_a_checkpoint_is_found(rehearsal):
    small = rehearsal.project / "small"
    small.mkdir()
    wrapper = ["bwrap", "--dev-bind", "/", "/", "--size", str(900_000), "--tmpfs", small]
    links = rehearsal.run(wrapper=wrapper, run={"dir": "small/run"})
    failure = only_failure(links, "checkpoint")
    assert "No space left on device" in failure and "run.dir" in failure


@pytest.mark.long
def test_a_rehearsal_that_is_stopped_leaves_nothing(rehearsal, model):
    traps = rehearsal.traps
    traps.arm("step")
    recipe = write_recipe(rehearsal.project, model={"name": str(model)})
    with in_background(recipe, "--cluster", command="check", env=traps.environment) as controller:
        eventually(lambda: traps.is_sprung("step"))
        assert list(rehearsal.project.glob(".rehearsal-*"))
        controller.terminate()
        assert controller.wait(60) != 0 and "Traceback" not in controller.stderr.read()
    assert list(rehearsal.project.iterdir()) == [recipe]
    eventually(lambda: not traps.processes())


def test_a_run_folder_that_cannot_be_made_is_reported_before_any_worker_starts(tmp_path):
    recipe = write_recipe(tmp_path, run={"dir": "recipe.toml/run"})
    lines = freewheel("check", recipe, "--cluster", status=1).stdout.splitlines()
    assert lines[0].split()[:3] == ["FAILED", "run", "folder"]
    assert "can't be made inside" in lines[1] and lines[2] == "    Choose another run.dir."
    assert lines[-1].startswith("Failed: run folder.")
