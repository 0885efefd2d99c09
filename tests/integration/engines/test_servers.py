"""Whole runs on inference servers: SGLang's stand-in, a real vLLM and a real SGLang."""

import os
import re
import resource
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import psutil
import pytest

from freewheel.config.sections.model import LoraSettings
from freewheel.config.sections.workers import EngineSettings
from freewheel.errors import InputError
from freewheel.network import LOOPBACK
from freewheel.runtime.worker import WorkerDied
from freewheel.workers.api import MODEL_TOOLS
from freewheel.workers.placement import WorkerPlacement
from freewheel.workers.specs import EngineSpec

from support.models import curt_model, save_model
from support.paths import SUPPORT
from support.real_servers import MIXTURE, assert_it_learns, program_of
from support.runs import RunFiles, Traps, after_more_steps, freewheel, in_background, write_recipe
from support.servers import routing
from support.waiting import eventually
from support.workers import stand_in_program

PLAIN_VLLM = {
    "/is_paused": {},
    "/get_world_size": {"world_size": 1},
    "/server_info": {
        "vllm_config": {
            "model_config": {
                "logprobs_mode": "raw_logprobs",
                "max_model_len": 64,
                "return_sampling_mask": False,
                "hf_overrides": {},
            },
            "lora_config": None,
            "device_config": {"device": "cuda"},
            "scheduler_config": {
                "policy": "fcfs",
                "max_num_queued_reqs": None,
                "max_num_queued_tokens": None,
            },
            "weight_transfer_config": None,
        }
    },
}
PLAIN_SGLANG = {"tp_size": 1, "dp_size": 1, "max_req_input_len": 58, "enable_priority_scheduling": False}
PLAIN_SGLANG |= {"enable_lora": False, "max_lora_rank": None, "pp_size": 1}
PLAIN_SGLANG |= {"max_total_num_tokens": 1000, "max_queued_requests": None, "admin_api_key": None}
MASKING_VLLM = deepcopy(PLAIN_VLLM)
MASKING_VLLM["/server_info"]["vllm_config"]["model_config"]["return_sampling_mask"] = True
MASKING_VLLM["/server_info"]["vllm_config"]["scheduler_config"]["max_num_queued_tokens"] = 1000
SMALL_SGLANG = PLAIN_SGLANG | {"max_total_num_tokens": 64, "max_queued_requests": 8, "pp_size": 2}


def attach(harness, model, kind, url, settings=(), **needs):
    settings = EngineSettings(kind=kind, urls=[url], **dict(settings))
    return harness.start_engine(
        model, EngineSpec(settings, 100, 0, **needs), WorkerPlacement("cpu", "float32", 1, url=url)
    )


@pytest.mark.parametrize(
    ("kind", "routes", "needs", "flags"),
    [
        ("vllm", {}, {}, ["VLLM_SERVER_DEV_MODE=1"]),
        (
            "vllm",
            PLAIN_VLLM,
            {},
            ["--enable-scale-out", "--logprobs-mode processed_logprobs", "--max-model-len 100"],
        ),
        (
            "vllm",
            PLAIN_VLLM,
            {"broadcast": True, "supports": True},
            ["--weight-transfer-config", "--return-sampling-mask"],
        ),
        (
            "vllm",
            PLAIN_VLLM,
            {"lora": LoraSettings()},
            ["--enable-lora", "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"],
        ),
        (
            "sglang",
            {"/server_info": PLAIN_SGLANG},
            {"lora": LoraSettings()},
            ["--admin-api-key", "--context-length 108", "--enable-lora"],
        ),
        ("vllm", MASKING_VLLM, {}, ["no --return-sampling-mask", "no --max-num-queued-tokens"]),
        (
            "sglang",
            {"/server_info": SMALL_SGLANG},
            {"broadcast": True},
            ["its KV cache holds 64", "no --max-queued-requests", "--pp-size 1"],
        ),
        ("sglang", PLAIN_VLLM, {}, ["is not a SGLang server"]),
    ],
)
def test_a_server_that_lacks_a_flag_is_refused_with_its_name(harness, model, kind, routes, needs, flags):
    answers = {path: [(200, value)] for path, value in routes.items()}
    answers["/inference/v1/generate"] = [(403, {"error": "Scale-out endpoints are disabled."})]
    with routing(answers) as server, pytest.raises(InputError) as refusal:
        attach(harness, model, kind, server.url, **needs)
    assert server.url in str(refusal.value) and all(flag in str(refusal.value) for flag in flags)


def test_a_server_that_refuses_the_key_only_for_its_admin_routes_is_explained(harness, model):
    info = PLAIN_SGLANG | {"max_req_input_len": 1000, "admin_api_key": "<redacted>"}
    routes = {"/server_info": [(200, info)], "/continue_generation": [(401, {"error": "Unauthorized"})]}
    with routing(routes) as server, pytest.raises(InputError, match=r"variable in engine\.api_key_env"):
        attach(harness, model, "sglang", server.url)


def test_a_server_that_is_not_there_or_cannot_start_is_explained(harness, model, tmp_path, port):
    with pytest.raises(WorkerDied, match=r"No vLLM server answered at .* within 0\.5 s \(engine\.timeout\)"):
        attach(harness, model, "vllm", f"http://{LOOPBACK}:{port}", {"timeout": 0.5})
    with pytest.raises(InputError, match=r"engine\.program: '/no/vllm' can't be run"):
        harness.start_engine(model, EngineSpec(EngineSettings(kind="vllm", program="/no/vllm"), 100, 0))
    program = tmp_path / "vllm"
    program.write_text('#!/bin/sh\necho loading\necho "ValueError: GPUs $CUDA_VISIBLE_DEVICES: $*"\n')
    program.chmod(0o755)
    settings = EngineSettings(kind="vllm", program=str(program), tensor_parallel=2, flags=["--last"])
    with pytest.raises(
        WorkerDied, match=r"has ended\. Its log is .*\n +ValueError: GPUs 2,3: serve .* --host 127\.0\.0\.1"
    ) as end:
        harness.start_engine(
            model, EngineSpec(settings, 100, 0), WorkerPlacement("cuda:2", "bfloat16", 1, gpus=(2, 3))
        )
    log = Path(str(end.value).partition("log is ")[2].partition(":")[0])
    command = log.read_text().splitlines()[0]
    assert "--tensor-parallel-size 2" in command and command.endswith("--last")


def test_a_launched_server_may_open_many_sockets_and_gets_a_key_that_no_command_line_shows(
    harness, model, tmp_path
):
    program = tmp_path / "sglang"
    program.write_text('#!/bin/sh\necho "Error: $(ulimit -Sn) files, key $SGLANG_ADMIN_API_KEY."\n')
    program.chmod(0o755)
    harness.stop(harness.run(harness.runtime.start("first", MODEL_TOOLS())))  # so that the fork server is up
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    for fork_server in psutil.Process().children():
        fork_server.rlimit(resource.RLIMIT_NOFILE, (1000, hard_limit))
    with pytest.raises(WorkerDied) as end:
        harness.start_engine(model, EngineSpec(EngineSettings(kind="sglang", program=str(program)), 100, 0))
    command, printed = Path(str(end.value).partition("log is ")[2].partition(":")[0]).read_text().splitlines()
    files, key = re.fullmatch(r"Error: (\d+) files, key (\w{32,})\.", printed).groups()
    assert int(files) == hard_limit and key not in command


@pytest.mark.long
def test_launched_servers_are_colocated_replaced_and_never_left_running(tmp_path):
    server = {"kind": "sglang", "program": stand_in_program(tmp_path)}
    recipe = write_recipe(
        tmp_path,
        model=curt_model(tmp_path),
        run={"steps": 10_000},
        engine=server | {"weights": "broadcast"},
        evaluator=server | {"devices": ["cpu"]},
        eval=[{"max_tasks": 2, "every": 1000}],
        schedule={"mode": "sync"},
    )
    run = RunFiles(tmp_path / "run")
    traps = Traps(tmp_path)

    with in_background(recipe, env=traps.environment) as controller:
        after_more_steps(run, controller)
        eventually(lambda: run.evaluations)
        for role in ("Started trainer", ", engine", "lent engine"):
            worker = psutil.Process(run.pids(role)[0])
            (worker.children(recursive=True) or [worker])[-1].kill()
            after_more_steps(run, controller)
        eventually(lambda: len(run.event_rows("restart")) >= 3)
    eventually(lambda: not traps.processes())
    assert {row["worker"] for row in run.event_rows("restart")} == {"trainer", "engine", "lent engine"}
    assert run.worst_mismatch < 1e-6


@pytest.mark.long
def test_an_attached_server_serves_one_run_after_another_and_needs_its_key(tmp_path, port):
    model = curt_model(tmp_path)
    script = SUPPORT / "sglang_stand_in.py"
    command = [
        sys.executable,
        script,
        "serve",
        "--model-path",
        model["name"],
        "--host",
        LOOPBACK,
        "--port",
        str(port),
    ]
    attached = {"kind": "sglang", "urls": [f"http://{LOOPBACK}:{port}"], "dtype": "float32"}
    recipe = write_recipe(tmp_path, model=model, engine=attached, eval=[{"max_tasks": 4}])
    run = RunFiles(tmp_path / "run")
    with subprocess.Popen([*command, "--admin-api-key", "sesame"]) as server:
        try:
            assert "engine.api_key_env" in freewheel("train", recipe, status=2).stderr
            keyed = os.environ | {"KEY": "sesame"}
            freewheel("train", recipe, "engine.api_key_env=KEY", env=keyed)
            scoring = [f"evaluator.{key}={value!r}" for key, value in attached.items()]
            scoring += [
                "evaluator.api_key_env=KEY",
                "engine.urls=[]",
                "--checkpoint",
                run.checkpoints.find(0),
            ]
            printed = freewheel("eval", recipe, *scoring, env=keyed, cwd=tmp_path).stdout
        finally:
            server.kill()
    run.assert_each_step_was_done_once()
    assert f"mean reward {run.evaluations[0]['eval/val/reward']:.3f}" in printed
    assert not (run.path / "weights").exists()


@pytest.mark.sglang
def test_a_mixture_learns_on_a_real_sglang_with_every_broadcast_verified(tmp_path):
    model = save_model(tmp_path / "model", "qwen3_moe", **MIXTURE, eos_token_id=[2, *range(200, 230)])
    engine = {"kind": "sglang", "program": program_of("sglang", tmp_path), "weights": "broadcast"}
    assert_it_learns(tmp_path, model, engine=engine, rollout={"top_k": 50})


@pytest.mark.vllm
def test_the_calculator_trains_on_a_real_vllm(tmp_path):
    engine = ["engine.kind=vllm", f"engine.program={os.environ['FREEWHEEL_VLLM']}", "engine.cache_gb=1"]
    freewheel(
        "train",
        "calculator",
        *engine,
        "run.steps=10",
        "trainer.dtype=float32",  # as the server is, also on a CPU that is faster in bf16
        "schedule.mode=async",
        "eval=[]",
        f"run.dir={tmp_path}",
    )
    run = RunFiles(tmp_path)
    run.assert_each_step_was_done_once()
    continued = run.continued_turns
    mismatches = [row["train/mismatch_kl"] for row in run.steps]
    print(f"{continued} turns were continued across a sync. Mismatch KL: at most {max(mismatches):.2g}.")
    print("Rewards:", [round(row["train/reward"], 2) for row in run.steps])
    assert len(mismatches) == 10 and max(mismatches) < 1e-4 and continued and not run.events("restart")
