"""Turns a second through the controller alone: the real rollout loop, scheduler, router, chat template,
tool runtime and store, against an engine that answers at once and a trainer that takes no time.

With --logging, what it costs in CPU time to log each turn so that an episode can go on after a crash.
"""

import argparse
import asyncio
import gc
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import freewheel as fw
from freewheel.chat.formats.hermes import format_call
from freewheel.chat.renderer import Renderer
from freewheel.config.loading import load_recipe
from freewheel.controller.group_tasks import GroupTasks
from freewheel.controller.rollout_loop import RolloutLoop
from freewheel.engines.protocol import Completion, Request
from freewheel.engines.router import Router
from freewheel.model.tiny_tokenizer import save_tiny_tokenizer
from freewheel.monitoring.failures import FailureMonitor
from freewheel.playing.turn_logs import TurnLogs
from freewheel.rollout.runner import RolloutRunner
from freewheel.rollout.task_source import TaskSources
from freewheel.runtime.interrupts import run_interruptibly
from freewheel.runtime.messages import Call, encode
from freewheel.schedule.scheduler import RunShape, Scheduler
from freewheel.store.folder import RunFolder
from freewheel.store.run_store import RunStore

TURNS = 40_960


class Counting(fw.Env):
    """Every result is different, so that nothing can be remembered from an earlier turn."""

    calls = 0

    @classmethod
    def tasks(cls, split: str, options: dict[str, Any]) -> list[dict[str, Any]]:
        return [{"question": f"Count up from {number}."} for number in range(1000)]

    async def reset(self, task: fw.Task) -> str:
        return str(task["question"])

    @fw.tool
    async def count(self, step: int) -> dict[str, int]:
        """Add to the counter."""
        Counting.calls += step
        return {"counter": Counting.calls}

    async def reward(self, episode: fw.Episode) -> float:
        return episode.id % 2


class Replayed(Counting):
    safe_to_replay = True


class Snapshotted(Counting):
    async def snapshot(self) -> dict[str, int]:
        return {"calls": Counting.calls}

    async def restore(self, state: dict[str, int]) -> None:
        Counting.calls = state["calls"]


@dataclass(frozen=True)
class Workload:
    in_flight: int
    turns: int
    env: str = f"{Path(__file__).absolute()}:Counting"
    call: str = format_call("count", {"step": 1})
    total_turns: int = TURNS


class InstantEngine:
    """Gives every request the same tokens, so that only the controller takes time."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self.version = 0

    async def generate(self, request: Request) -> Completion:
        encode(Call(0, "generate", (0, request), {}))  # as for a worker process
        await asyncio.sleep(0)
        count = len(self._tokens)
        return Completion(list(self._tokens), [-0.1] * count, [self.version] * count, "stop")


async def seconds_per_turn(
    workload: Workload, scratch: Path, clock: Callable[[], float], *, logs: bool
) -> float:
    in_flight = workload.in_flight
    turns = workload.turns
    steps = max(1, workload.total_turns // (in_flight * turns))
    source = {"env": workload.env, "max_turns": turns, "max_episode_tokens": 10**6, "continue_episodes": logs}
    recipe = load_recipe("vault-grpo", {"source": [source | {"name": "vault"}], "schedule.mode": "sync"})
    folder = RunFolder(scratch)
    save_tiny_tokenizer(scratch)
    renderer = Renderer.from_folder(scratch, {}, "tiny")
    engine: Any = InstantEngine([*renderer.vocabulary.encode(workload.call), renderer.end_of_turn])
    async with AsyncExitStack() as cleanup:
        task_sources = TaskSources()
        runner = RolloutRunner(await task_sources.load(recipe.source[0]), renderer, 10**6, recipe.rollout)
        await task_sources.start(cleanup, trial=False)
        scheduler = Scheduler(
            recipe.schedule, RunShape(steps, in_flight // 8, 8, False), {"vault": 1}, time.monotonic
        )
        run_store = cleanup.enter_context(closing(RunStore(folder)))
        runners = {"vault": runner}
        rollouts = RolloutLoop(
            scheduler,
            runners,
            GroupTasks(runners, run_store.database, seed=0),
            Router([engine]),
            run_store.database,
            run_store.journal,
            FailureMonitor(run_store.journal, 1, 0),
            turn_logs=TurnLogs(run_store.turn_logs, run_store.journal),
        )
        running = asyncio.create_task(rollouts.run())
        started = clock()
        played = 0
        for engine.version in range(steps):
            rollouts.publish(engine.version)
            played += sum(episode.turns for episode in (await rollouts.next_batch()).episodes)
        seconds = clock() - started
        running.cancel()
        await asyncio.wait([running])
    assert played == steps * in_flight * turns
    return seconds / played


def measure(workload: Workload, clock: Callable[[], float], *, logs: bool = True) -> float:
    gc.collect()
    with tempfile.TemporaryDirectory() as scratch:
        return run_interruptibly(seconds_per_turn(workload, Path(scratch), clock, logs=logs))


def paired_seconds(workload: Workload, repeats: int) -> list[dict[bool, float]]:
    """For each pair, the CPU time of a turn with logging and without. The two processes take turns to log."""
    pairs = []
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, fork) as first, ProcessPoolExecutor(1, fork) as second:
        warm_up = replace(workload, in_flight=8, turns=10)  # for the imports and the caches
        for run in [process.submit(measure, warm_up, time.process_time) for process in (first, second)]:
            run.result()
        for repeat in range(repeats):
            processes = {True: first, False: second} if repeat % 2 else {False: first, True: second}
            runs = {
                logs: process.submit(measure, workload, time.process_time, logs=logs)
                for logs, process in processes.items()
            }
            pairs.append({logs: run.result() for logs, run in runs.items()})
    return pairs


def compare_logging(repeats: int) -> None:
    """The two runs of a pair share one core at the same time, so that its changes of speed hit both alike."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    here = Path(__file__).absolute()
    workloads = {
        "replay": Workload(408, 10, f"{here}:Replayed", total_turns=0),
        "snapshot": Workload(48, 100, f"{here}:Snapshotted", total_turns=0),
        "the vault": Workload(408, 10, "vault", format_call("inspect", {}), total_turns=0),
    }
    print("| Environment | In flight | Turns | CPU µs a turn, unlogged | Throughput lost | Quartiles |")
    print("| --- " * 6 + "|")
    for name, workload in workloads.items():
        plain = []
        lost = []
        for seconds in paired_seconds(workload, repeats):
            plain.append(seconds[False])
            lost.append(1 - seconds[False] / seconds[True])
        low, median, high = statistics.quantiles(lost, method="inclusive")
        figures = f"{statistics.median(plain) * 1e6:.0f} | {median:.1%} | {low:.1%} to {high:.1%}"
        print(f"| {name} | {workload.in_flight} | {workload.turns} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, help="by default 3, or 10 pairs with --logging")
    parser.add_argument("--logging", action="store_true")
    arguments = parser.parse_args()
    if arguments.logging:
        compare_logging(arguments.repeats or 10)
        return
    results: dict[tuple[int, int], list[float]] = {(408, 10): [], (4096, 10): [], (408, 100): []}
    for _ in range(arguments.repeats or 3):
        for (in_flight, turns), times in results.items():
            times.append(measure(Workload(in_flight, turns), time.perf_counter))
    print(
        "| Episodes in flight | Turns an episode | Turns a second | Time per turn, relative |\n"
        + "| --- " * 4
        + "|"
    )
    base = statistics.median(results[408, 10])
    for (in_flight, turns), times in results.items():
        median = statistics.median(times)
        print(f"| {in_flight:,} | {turns} | {1 / median:,.0f} | {median / base:.2f} |")


if __name__ == "__main__":
    main()
