"""Training steps on a model of Qwen3.5's shape, with the prompt shared and by the plain path.

The model has random weights, and Qwen3.5's layers and head sizes at a smaller width. Times are this process's
CPU time on one thread, so other work on the machine changes them little.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from measure import print_header, print_row
from transformers import AutoConfig, AutoModelForCausalLM

from freewheel.config.sections.workers import TrainerSettings
from freewheel.model.policy import Policy
from freewheel.records import StepRecord, Trace
from freewheel.trainer.plan import cut_micro_batches
from freewheel.trainer.trainer import Trainer

VOCABULARY = 4096
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 896,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def make_group(size: int, prompt_tokens: int, turn_tokens: int) -> list[list[Trace]]:
    chance = random.Random(0)
    prompt = chance.choices(range(VOCABULARY), k=prompt_tokens)
    group = []
    for _ in range(size):
        trace = Trace()
        trace.add_context(prompt)
        trace.add_turn(
            chance.choices(range(VOCABULARY), k=turn_tokens), [0.0] * turn_tokens, [0] * turn_tokens
        )
        group.append([trace])
    return group


def one_update(group: list[list[Trace]], rewards: list[float], lr_scale: float = 1.0) -> StepRecord:
    """A step on one group of single turns."""
    episodes = list(range(len(group)))
    settings = TrainerSettings()
    return StepRecord(
        step=1,
        episodes=episodes,
        groups=[0] * len(group),
        rewards=[[reward] for reward in rewards],
        updates=[cut_micro_batches(group, episodes, settings.micro_batch_tokens)],
        minibatches=[episodes],
        lr_scale=lr_scale,
        lr=settings.lr * lr_scale,
        temperature=1.0,
        seed=0,
        threads=1,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--turn-tokens", type=int, default=64)
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    group = make_group(arguments.group_size, arguments.prompt_tokens, arguments.turn_tokens)
    record = one_update(group, [0.0] * len(group), lr_scale=0.0)
    torch.manual_seed(0)
    print_header("Path", "Tokens computed", "CPU seconds a step", "Gradient norm")
    with tempfile.TemporaryDirectory() as scratch:
        AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **SHAPE)).save_pretrained(
            scratch
        )
        for path in ("Shared prefix", "Plain"):
            policy = Policy(Path(scratch), torch.device("cpu"), torch.float32)
            if path == "Plain":
                policy.use_plain_path("the benchmark asks for it")
            trainer = Trainer(policy, TrainerSettings(), None, torch.float32)
            seconds = []
            for _ in range(arguments.steps):
                started = time.process_time()
                result = trainer.step(record, group)
                seconds.append(time.process_time() - started)
            print_row(
                path, result.packed_tokens, f"{median(seconds):.2f}", f"{result.metrics['grad_norm']:.5f}"
            )


if __name__ == "__main__":
    main()
