"""Tokens a second from the embedded engine and from a vLLM server on a CPU, each on one thread in fp32."""

import argparse
import json
import os
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from statistics import median

import torch
from engine_speed import random_prompts, tokens_per_second
from measure import print_header, print_row
from vllm_server import HOST, serving

from freewheel.config.sections.workers import InferenceSettings
from freewheel.engines.embedded.engine import EmbeddedEngine
from freewheel.model.folder import find_model
from freewheel.model.policy import Policy
from freewheel.runtime.memory import KEEP_FREED_MEMORY

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUESTS = 32
PROMPT_TOKENS = 32
NEW_TOKENS = 64
FLAGS = "--dtype float32 --max-model-len 1024 --enforce-eager --generation-config vllm".split()


def vllm_speed(port: int, prompts: list[list[int]], new_tokens: int) -> float:
    body = {"prompt": prompts, "max_tokens": new_tokens, "temperature": 1, "ignore_eos": True, "logprobs": 0}
    started = time.perf_counter()
    with closing(HTTPConnection(HOST, port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        sampled = json.load(connection.getresponse())["usage"]["completion_tokens"]
    assert sampled == len(prompts) * new_tokens
    return float(sampled / (time.perf_counter() - started))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the `vllm` command of a CPU build")
    parser.add_argument("--pairs", type=int, default=3)
    arguments = parser.parse_args()
    if "GLIBC_TUNABLES" not in os.environ:  # as in an engine's worker; glibc reads them only at the start
        os.execve(
            sys.executable,
            [sys.executable, *sys.orig_argv[1:]],
            os.environ | {"GLIBC_TUNABLES": KEEP_FREED_MEMORY},
        )
    torch.set_num_threads(1)
    model = find_model(MODEL)
    policy = Policy(model, torch.device("cpu"), torch.float32)
    engine = EmbeddedEngine(policy, InferenceSettings(), 8192, 0, torch.float32)
    ratios = []
    with serving([arguments.program, "serve", str(model), *FLAGS]) as port:
        warm_up = random_prompts(REQUESTS, PROMPT_TOKENS, seed=arguments.pairs)
        tokens_per_second(engine, warm_up, 4)
        vllm_speed(port, warm_up, 4)
        print_header("Seed", "Embedded", "vLLM", "Ratio")
        for seed in range(arguments.pairs):
            prompts = random_prompts(REQUESTS, PROMPT_TOKENS, seed)
            ours = tokens_per_second(engine, prompts, NEW_TOKENS)
            theirs = vllm_speed(port, prompts, NEW_TOKENS)
            ratios.append(ours / theirs)
            print_row(seed, f"{ours:.1f}", f"{theirs:.1f}", f"{ratios[-1]:.2f}")
    print(f"Median ratio: {median(ratios):.2f}")


if __name__ == "__main__":
    main()
