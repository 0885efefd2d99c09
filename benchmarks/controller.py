"""Turns a second through the controller alone: the real rollout loop, scheduler, router, chat template,
tool runtime and store, against an engine that answers at once and a trainer that takes no time."""

import argparse
import asyncio
import statistics
import tempfile
import time
from contextlib import AsyncExitStack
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


async def seconds_per_turn(in_flight: int, turns: int, scratch: Path) -> float:
    steps = max(1, TURNS // (in_flight * turns))
    source = {"env": f"{Path(__file__).absolute()}:Counting", "max_turns": turns, "max_episode_tokens": 10**6}
    recipe = load_recipe("vault-grpo", {"source": [source | {"name": "vault"}], "schedule.mode": "sync"})
    folder = RunFolder(scratch)
    save_tiny_tokenizer(scratch)
    renderer = Renderer.from_folder(scratch, {}, "tiny")
    engine: Any = InstantEngine(
        [*renderer.vocabulary.encode(format_call("count", {"step": 1})), renderer.end_of_turn]
    )
    async with AsyncExitStack() as cleanup:
        task_sources = TaskSources()
        runner = RolloutRunner(await task_sources.load(recipe.source[0]), renderer, 10**6, recipe.rollout)
        await task_sources.start(cleanup, trial=False)
        scheduler = Scheduler(
            recipe.schedule, RunShape(steps, in_flight // 8, 8, False), {"vault": 1}, time.monotonic
        )
        run_store = RunStore(folder)
        runners = {"vault": runner}
        rollouts = RolloutLoop(
            scheduler,
            runners,
            GroupTasks(runners, run_store.database, seed=0),
            Router([engine]),
            run_store.database,
            run_store.journal,
            FailureMonitor(run_store.journal, 1, 0),
        )
        running = asyncio.create_task(rollouts.run())
        started = time.perf_counter()
        played = 0
        for engine.version in range(steps):
            rollouts.publish(engine.version)
            played += sum(episode.turns for episode in (await rollouts.next_batch()).episodes)
        seconds = time.perf_counter() - started
        running.cancel()
    assert played == steps * in_flight * turns
    return seconds / played


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    results: dict[tuple[int, int], list[float]] = {(408, 10): [], (4096, 10): [], (408, 100): []}
    for _ in range(repeats):
        for (in_flight, turns), times in results.items():
            with tempfile.TemporaryDirectory() as scratch:
                times.append(run_interruptibly(seconds_per_turn(in_flight, turns, Path(scratch))))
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
