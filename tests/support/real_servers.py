"""The inference servers that tests launch: a real vLLM, a real SGLang, and the stand-in for SGLang."""

import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import httpx2
from safetensors.torch import load_file, save_file

from freewheel.engines.servers.process import NO_TELEMETRY
from freewheel.network import LOOPBACK, reserved_port

from support.paths import SUPPORT
from support.runs import RunFiles, freewheel, write_recipe
from support.workers import stand_in_program

# The head size is one that vLLM has kernels for.
DENSE = {"head_dim": 64, "tie_word_embeddings": True}
MIXTURE = {"head_dim": 64, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
CONTEXT = 4096
ENVIRONMENT = NO_TELEMETRY | {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": LOOPBACK,
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}


@dataclass
class Server:
    """A running server, and the folder of its model."""

    kind: str
    model: Path
    client: httpx2.Client

    @property
    def url(self):
        return str(self.client.base_url).rstrip("/")


def kind_of(server):
    return "sglang" if server == "stand-in" else server


def python_of(server):
    """The interpreter of the environment that the server is installed in."""
    if server == "stand-in":
        return sys.executable
    if server == "sglang":
        return os.environ["FREEWHEEL_SGLANG_PYTHON"]
    return str(Path(os.environ["FREEWHEEL_VLLM"]).with_name("python"))


def program_of(server, folder):
    """What to give as `engine.program`."""
    if server == "stand-in":
        return stand_in_program(folder)
    if server == "vllm":
        return os.environ["FREEWHEEL_VLLM"]
    program = folder / "sglang-on-cpu"
    command = shlex.join([python_of(server), str(SUPPORT / "sglang_on_cpu.py")])
    program.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    program.chmod(0o755)
    return str(program)


@contextmanager
def started_by_hand(server, model, *flags, **environment):
    """Yields a client of a server that has only `flags`, and those that any model needs on a CPU."""
    command = [program_of(server, model.parent), "serve", "--host", LOOPBACK]
    if server == "vllm":
        command.insert(2, str(model))
        command += ["--max-model-len", str(CONTEXT), "--kv-cache-memory-bytes", "256M", "--enforce-eager"]
    else:
        command += ["--model-path", str(model), "--context-length", str(CONTEXT)]
    command += ["--dtype", "float32", *flags]
    log = model.parent / f"{server}.log"
    with (
        log.open("w") as output,
        reserved_port(LOOPBACK) as port,
        httpx2.Client(base_url=f"http://{LOOPBACK}:{port}", trust_env=False, timeout=300) as client,
    ):
        command += ["--port", str(port)]
        process = subprocess.Popen(
            command, env=os.environ | ENVIRONMENT | environment, stdout=output, stderr=output, process_group=0
        )
        try:
            while not _is_up(client):
                assert process.poll() is None, log.read_text()[-3000:]
                time.sleep(0.5)
            yield client
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def assert_it_learns(folder, model, **sections):
    """An asynchronous run on the server that `sections` name, with every sync verified in full."""
    defaults = {"run": {"steps": 20}, "trainer": {"batch_size": 16}, "tools": {"workers": 0}}
    recipe = write_recipe(folder, model={"name": str(model)}, **defaults | sections)
    freewheel("train", recipe, "schedule.mode=async", "engine.verify_sync=full")
    run = RunFiles(folder / "run")
    run.assert_each_step_was_done_once()
    rewards = [row["train/reward"] for row in run.steps]
    print(f"{run.continued_turns} turns were continued. Mismatch KL: at most {run.worst_mismatch:.2g}.")
    print("Rewards:", [round(reward, 2) for reward in rewards])
    assert run.worst_mismatch < 1e-6 and not run.events("restart")
    assert fmean(rewards[-5:]) > fmean(rewards[:5])


def spoil_weights(model):
    """Make every logit NaN."""
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] * float("nan")
    save_file(weights, model / "model.safetensors", {"format": "pt"})


def _is_up(client):
    try:
        return client.get("/health").is_success
    except httpx2.TransportError:
        return False
