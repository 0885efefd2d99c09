"""The embedded engine alone: a decoding step against the time that reading its bytes takes.

The prompts share nothing. A step includes scheduling and sampling, and its bytes are the weights once and
each sequence's keys and values once. A recurrent state is read and written.
"""

import gc
import random
from collections.abc import Iterator
from statistics import median

from freewheel.config.sections.workers import InferenceSettings
from freewheel.engines.embedded.engine import EmbeddedEngine
from freewheel.engines.embedded.state_cache import bytes_per_state
from freewheel.engines.protocol import Request
from freewheel.model.policy import Policy
from gpu.setup import Setup

WORKLOADS = [(8, 8192), (32, 1024), (64, 2048), (128, 2048)]
"""Sequences, and the tokens of each one's prompt."""
WARM_STEPS = 4
TIMED_STEPS = 32


def start_decoding(setup: Setup, policy: Policy, count: int, length: int) -> tuple[EmbeddedEngine, float]:
    """An engine whose sequences have their first token, and how long that took."""
    gc.collect()
    steps = WARM_STEPS + TIMED_STEPS
    # Draft tokens would make a step's work depend on what a random model samples.
    settings = InferenceSettings(guess_tokens=0, compile=not setup.is_small)
    capacity = count * (length + steps + 32)
    engine = EmbeddedEngine(policy, settings, capacity, 0, setup.dtype)
    rng = random.Random(0)
    prompts = [[index + 3, *rng.choices(range(3, 500), k=length - 1)] for index in range(count)]

    def prefill() -> None:
        for request_id, prompt in enumerate(prompts):
            engine.submit(request_id, Request(prompt, 1, 1.0, frozenset()), lambda _: None)
        while engine.busy:
            engine.step()

    seconds = setup.seconds(prefill)
    for request_id, prompt in enumerate(prompts):
        engine.submit(request_id, Request(prompt, steps + 1, 1.0, frozenset()), lambda _: None)
    for _ in range(WARM_STEPS):
        engine.step()
    return engine, seconds


def measure_shape(setup: Setup, shape: str, workloads: list[tuple[int, int]]) -> Iterator[tuple[str, str]]:
    policy = Policy(setup.model(shape), setup.device, setup.dtype)
    weight_bytes = sum(parameter.nbytes for parameter in policy.model.parameters())
    token_bytes = setup.dtype.itemsize * sum(
        key.numel() + value.numel() for key, value in policy.kv_shapes.values()
    )
    state_bytes = 2 * bytes_per_state(policy)
    bandwidth = setup.bandwidth
    start_decoding(setup, policy, 2, setup.scaled(2048))  # compiles
    for full_count, full_length in workloads:
        count = setup.scaled(full_count)
        length = setup.scaled(full_length)
        engine, prefill_seconds = start_decoding(setup, policy, count, length)
        seconds = median(setup.seconds(engine.step) for _ in range(TIMED_STEPS))
        del engine
        mean_length = length + WARM_STEPS + TIMED_STEPS / 2
        step_bytes = weight_bytes + state_bytes * count + token_bytes * count * mean_length
        utilization = step_bytes / bandwidth / seconds
        yield (
            f"Decoding, {shape}, {count} sequences of {length:,} tokens",
            f"{utilization:.1%} of {bandwidth / 1e12:.2f} TB/s; {count / seconds:,.0f} tokens a second; "
            f"prefill {count * length / prefill_seconds:,.0f}",
        )


def measure(setup: Setup) -> Iterator[tuple[str, str]]:
    yield from measure_shape(setup, "4B", WORKLOADS)
    yield from measure_shape(setup, "0.6B", WORKLOADS)
    yield from measure_shape(setup, "mixture", [(64, 2048)])
    yield from measure_shape(setup, "hybrid", [(16, 8192)])
