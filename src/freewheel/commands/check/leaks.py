"""Finds what a worker holds more and more of as episodes come and go."""

from itertools import pairwise

from freewheel.commands.check.findings import Finding
from freewheel.commands.check.stress import drive
from freewheel.config.sections.rollout import PlaySettings
from freewheel.envs.runtime.pool import WorkerPool
from freewheel.records import Episode
from freewheel.rollout.task_source import TaskSource
from freewheel.runtime.worker import WorkerDied

# The first round fills pools and caches. A leak is growth in each of the others.
ROUNDS = 3
MAX_CONCURRENCY = 8
LEAST_GROWTH = {"bytes of memory": (30_000, 2**21)}
"""For an episode, and for a round. Whatever is counted whole has `LEAST_COUNT`."""
LEAST_COUNT = (0.1, 2)


async def find_leaks(task_source: TaskSource[PlaySettings], count: int) -> list[Finding]:
    """The stage must have one worker. `count` is a round's episodes."""
    pool, played, readings = task_source.host.pool, list[Episode](), []
    assert isinstance(pool, WorkerPool)
    for _ in range(ROUNDS):
        await drive(
            task_source, played, concurrency=min(count, MAX_CONCURRENCY), count=count, seconds=float("inf")
        )
        try:
            readings.append(await pool.resource_usage())
        except WorkerDied:
            return []  # a crash has a finding of its own
    findings = []
    for name in readings[0]:
        growth = min(after[name] - before[name] for before, after in pairwise(readings))
        for_episode, for_round = LEAST_GROWTH.get(name, LEAST_COUNT)
        if growth >= max(for_episode * count, for_round):
            seen = f"{name} grow by {growth / count:,.1f} an episode"
            mend = "Release in `close` what an episode opens, and put a bound on what is kept beyond it."
            findings.append(Finding("leak", task_source.settings.key, seen, mend, grave=True))
    return findings
