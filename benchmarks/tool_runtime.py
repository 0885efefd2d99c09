"""Tool calls through worker processes: how many a second, and what becomes of episodes amid faults."""

import asyncio
import os
import random
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil

import freewheel as fw
from freewheel.chat.formats.hermes import format_call
from freewheel.config.loading import load_recipe
from freewheel.records import Episode
from freewheel.rollout.scripted import play_script, saying
from freewheel.rollout.task_source import TaskSources
from freewheel.runtime.interrupts import run_interruptibly

CONCURRENCY = 256
CALLS_AN_EPISODE = 10
TIMEOUT = 2.0
FAULTS = {"raise": 0.01, "hang": 0.00005, "kill": 0.00005}


class Trivial(fw.Env):
    """Its tool does no work, so only the runtime is measured. On request it raises, hangs or dies."""

    @classmethod
    def tasks(cls, split: str, options: dict[str, Any]) -> list[dict[str, Any]]:
        return [{}]

    def reset(self, task: fw.Task) -> str:
        return "Go."

    @fw.tool
    def act(self, how: str) -> str:
        """A plain method, so each call also crosses to its episode's thread."""
        if how == "raise":
            raise ConnectionError("planted")
        while how == "hang":
            pass
        if how == "kill":
            os._exit(1)
        return how

    def reward(self, episode: fw.Episode) -> float:
        return 1


def megabytes() -> float:
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e6


async def drive(calls: int, faults: dict[str, float]) -> tuple[Counter[str], float, list[float]]:
    source = {
        "env": f"{Path(__file__).absolute()}:Trivial",
        "name": "vault",
        "tool_workers": 2,
        "tool_timeout": TIMEOUT,
    }
    task_sources = TaskSources()
    rng = random.Random(0)
    counts = Counter[str]()
    memory = list[float]()
    task_source = await task_sources.load(load_recipe("vault-grpo", {"source": [source]}).source[0])

    async def play() -> None:
        while counts["calls"] < calls:
            plan = rng.choices(
                [*faults, "work"], [*faults.values(), 1 - sum(faults.values())], k=CALLS_AN_EPISODE
            )
            episode = Episode(task_source.tasks[0])
            planted = next((how for how in plan if how != "work"), "sound")
            counts["started"] += 1
            await play_script(
                task_source, episode, saying(format_call("act", {"how": how}) for how in plan), scored=True
            )
            assert (episode.reward is None) != (episode.error is None)
            outcome = "failed" if episode.error else "finished"
            counts[f"{planted}, {outcome}"] += 1
            counts["calls"] += len(episode.tool_calls)
            counts["restarts"] += episode.restarts
            if counts["calls"] >= (len(memory) + 1) * calls / 10:
                memory.append(megabytes())

    async with AsyncExitStack() as cleanup:
        await task_sources.start(cleanup, trial=False)
        started = time.perf_counter()
        await asyncio.gather(*(play() for _ in range(CONCURRENCY)))
        return counts, time.perf_counter() - started, memory


def main() -> None:
    speeds = []
    for _ in range(3):
        counts, seconds, _ = run_interruptibly(drive(30_000, {}))
        speeds.append(counts["calls"] / seconds)
    print(f"With no faults: {median(speeds):,.0f} calls a second ({min(speeds):,.0f} to {max(speeds):,.0f})")
    counts, seconds, memory = run_interruptibly(drive(100_000, FAULTS))
    print(f"With faults, in {seconds:.0f} s: {dict(sorted(counts.items()))}")
    assert counts["started"] == sum(count for name, count in counts.items() if "," in name)
    sound = counts["sound, finished"] / (counts["sound, finished"] + counts["sound, failed"])
    print(f"Episodes with no planted fault that finished: {sound:.2%}")
    print(f"Megabytes in all processes, after each tenth: {' '.join(f'{size:.0f}' for size in memory)}")
    print(f"Processes left: {len(psutil.Process().children(recursive=True))}")


if __name__ == "__main__":
    main()
