"""Finds resources that an environment's worker uses more and more of as episodes run."""

from itertools import pairwise

from freewheel.commands.check.findings import Finding
from freewheel.commands.check.stress import run_under_load
from freewheel.config.sections.rollout import PlaySettings
from freewheel.envs.runtime.pool import WorkerPool
from freewheel.records import Episode
from freewheel.rollout.task_source import TaskSource
from freewheel.runtime.worker import WorkerDied

# The first round fills pools and caches. A leak is growth in each of the others.
ROUNDS = 3
MAX_CONCURRENCY = 8
MIN_GROWTH = {"bytes of memory": (30_000, 2**21)}
"""Per episode and per round. Resources that are counted, such as files, have `MIN_COUNT_GROWTH`."""
MIN_COUNT_GROWTH = (0.1, 2)


async def find_leaks(task_source: TaskSource[PlaySettings], count: int) -> list[Finding]:
    """The source must have exactly one worker. `count` is the number of episodes in a round."""
    pool = task_source.host.pool
    episodes = list[Episode]()
    usages = []
    assert isinstance(pool, WorkerPool)
    for _ in range(ROUNDS):
        await run_under_load(
            task_source, episodes, concurrency=min(count, MAX_CONCURRENCY), count=count, seconds=float("inf")
        )
        try:
            usages.append(await pool.resource_usage())
        except WorkerDied:
            return []  # a crash has a finding of its own
    findings = []
    for name in usages[0]:
        growth = min(after[name] - before[name] for before, after in pairwise(usages))
        per_episode, per_round = MIN_GROWTH.get(name, MIN_COUNT_GROWTH)
        if growth >= max(per_episode * count, per_round):
            problem = f"{name} grow by {growth / count:,.1f} an episode"
            advice = "Release in `close` what an episode opens, and put a bound on what is kept beyond it."
            findings.append(Finding("leak", task_source.settings.key, problem, advice, is_error=True))
    return findings
