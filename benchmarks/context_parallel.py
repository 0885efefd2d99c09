"""A rank's peak activation memory in a step on one long episode, alone and under context parallelism.

The ranks are processes on this machine's CPU, and the model has random weights. The figure is how far a
rank's resident memory rises during the step, so it also counts gradients, gathered weights and the buffers of
collectives. It needs Linux and glibc.
"""

import argparse
import ctypes
import multiprocessing
import random
import re
import tempfile
from dataclasses import replace
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import torch
from measure import print_header, print_row
from plain_path import VOCABULARY, one_update
from transformers import AutoConfig, AutoModelForCausalLM

from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.config.sections.workers import TrainerSettings
from freewheel.model.policy import Policy
from freewheel.model.ranks import Ranks
from freewheel.model.sharded import ShardedPolicy
from freewheel.network import LOOPBACK, Address, reserved_port
from freewheel.records import Trace
from freewheel.trainer.trainer import Trainer

SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
TURN_TOKENS = 128
M_MMAP_THRESHOLD = -3
CPU = torch.device("cpu")


def make_episode(tokens: int) -> list[Trace]:
    """Observations and turns of equal length."""
    chance = random.Random(0)
    trace = Trace()
    while len(trace) < tokens:
        trace.add_context(chance.choices(range(VOCABULARY), k=TURN_TOKENS))
        turn = chance.choices(range(VOCABULARY), k=TURN_TOKENS)
        trace.add_turn(turn, [-8.3] * TURN_TOKENS, [0] * TURN_TOKENS)
    return [trace]


def step_on(trainer: Trainer, tokens: int) -> float:
    """Returns the gradient's norm."""
    episode = make_episode(tokens)
    record = one_update([episode], [1.0], lr_scale=0.0)
    rewards = [0.0] * (len(episode[0].turn_ends) - 1) + [1.0]
    return trainer.step(replace(record, rewards=[rewards]), [episode]).metrics["grad_norm"]


def status_mb(key: str) -> float:
    found = re.search(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def run_rank(
    rank: int,
    settings: TrainerSettings,
    folder: Path,
    address: Address,
    tokens: int,
    results: "SimpleQueue[tuple[float, float]]",
) -> None:
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 2**16)  # so that a freed tensor leaves the process at once
    if settings.ranks == 1:
        policy = Policy(folder, CPU, torch.float32)
    else:
        ranks = Ranks(rank, settings.mesh)
        ranks.connect(address, CPU)
        policy = ShardedPolicy(folder, CPU, torch.float32, None, ranks, torch.float32)
    trainer = Trainer(policy, settings, AlgorithmSettings(name="ppo"), torch.float32)
    step_on(trainer, 2 * TURN_TOKENS)  # creates the optimiser's state
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_mb("VmRSS")
    grad_norm = step_on(trainer, tokens)
    results.put((status_mb("VmHWM") - before, grad_norm))


def measure(settings: TrainerSettings, folder: Path, tokens: int) -> tuple[float, float]:
    """The highest peak of any rank, and the gradient's norm."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    with reserved_port(LOOPBACK) as port:
        arguments = (settings, folder, (LOOPBACK, port), tokens, results)
        torch.multiprocessing.start_processes(run_rank, arguments, settings.ranks, start_method="fork")
    peak: tuple[float, float] = max(results.get() for _ in range(settings.ranks))
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--ranks", type=int, default=4)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print_header("Activation checkpointing", "`context_parallel`", "Peak MB", "Share", "Gradient norm")
    with tempfile.TemporaryDirectory() as scratch:
        AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **SHAPE)).save_pretrained(scratch)
        for checkpoints in (False, True):
            peaks = []
            for ranks in (1, arguments.ranks):
                settings = TrainerSettings(
                    workers=ranks, context_parallel=ranks, activation_checkpointing=checkpoints
                )
                peak, grad_norm = measure(settings, Path(scratch), arguments.tokens)
                peaks.append(peak)
                share = f"{peak / peaks[0]:.0%}"
                print_row("On" if checkpoints else "Off", ranks, f"{peak:.0f}", share, f"{grad_norm:.5f}")


if __name__ == "__main__":
    main()
