"""What verifying a weight sync costs on one thread, and how much of one small step the checksums see."""

import argparse
import hashlib
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
from measure import median_and_range, print_header, print_row

from freewheel.config.sections.workers import TrainerSettings
from freewheel.model.folder import find_model
from freewheel.model.policy import Policy
from freewheel.records import Trace
from freewheel.trainer.trainer import Trainer
from freewheel.weight_sync.checksums import checksums_in
from freewheel.weight_sync.flat_file import FlatFiles

REPEATS = 7
TOKENS = list(range(100, 164))


def milliseconds(work: Callable[[], object]) -> str:
    """Of CPU time. The first call is left out, since it faults pages in."""
    work()
    times = []
    for _ in range(REPEATS):
        started = time.thread_time()
        work()
        times.append(1000 * (time.thread_time() - started))
    return median_and_range(times, ".1f")


def report_costs(policy: Policy) -> None:
    def hash_everything() -> None:
        for parameter in policy.trainable.values():
            hashlib.sha256(parameter.detach().numpy().data).digest()

    print_header("Work", "Milliseconds")
    for dtype in (torch.float32, torch.bfloat16):
        print_row(f"Checksums in {dtype}", milliseconds(partial(checksums_in, policy, dtype)))
    with tempfile.NamedTemporaryFile() as file:
        files = FlatFiles(policy, torch.float32)
        print_row("Writing a snapshot to shared memory", milliseconds(lambda: files.write(file.name, 0)))
    print_row("SHA-256 of every byte, as vLLM computes it", milliseconds(hash_everything))


def report_changes(policy: Policy, steps: int) -> None:
    trainer = Trainer(policy, TrainerSettings(), None, torch.float32)
    trace = Trace()
    trace.add_context(TOKENS[:1])
    trace.add_turn(TOKENS[1:], [0.0] * len(TOKENS[1:]), [0] * len(TOKENS[1:]))
    print_header("Step at lr 1e-6", "Matrices whose checksum in bf16 changed", "Vectors")
    for step in range(1, steps + 1):
        before = checksums_in(policy, torch.bfloat16)
        logprobs_A = trainer.predict(trainer.pack([(0, 0)], [[trace]]), 1.0).logprobs_A
        logprobs_A.mean().neg().backward()
        trainer.optimizer.step(1.0)
        after = checksums_in(policy, torch.bfloat16)
        cells = []
        for dimensions in (2, 1):
            names = [name for name, parameter in policy.trainable.items() if parameter.ndim == dimensions]
            cells.append(f"{sum(before[name] != after[name] for name in names)} of {len(names)}")
        print_row(step, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    policy = Policy(find_model(arguments.model), torch.device("cpu"), torch.float32)
    report_costs(policy)
    report_changes(policy, arguments.steps)


if __name__ == "__main__":
    main()
