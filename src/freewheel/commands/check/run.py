"""`freewheel check`, and the few seconds of it that come before training."""

import asyncio
import math
from collections.abc import Awaitable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

from freewheel.commands.check import determinism
from freewheel.commands.check.answer_keys import find_unmatchable_truths
from freewheel.commands.check.findings import Finding, Report
from freewheel.commands.check.leaks import find_leaks
from freewheel.commands.check.parity import find_differences, find_overlap
from freewheel.commands.check.reward_hacks import try_lazy_answers
from freewheel.commands.check.stress import drive, find_doubts, find_faults, read_load
from freewheel.config.inheritance import inherited_limits
from freewheel.config.recipe import Recipe
from freewheel.config.sections.rollout import EvalSettings, PlaySettings, SourceSettings
from freewheel.envs.runtime.host import EnvHost
from freewheel.errors import RunError
from freewheel.monitoring.progress import Progress
from freewheel.records import Episode
from freewheel.rollout.task_source import TaskSource, TaskSources
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.interrupts import run_interruptibly

SHORT_EPISODES, FEWEST_EPISODES, MAX_EPISODES = 16, 32, 20_000
SHORT_LAZY_TASKS, LAZY_TASKS = 3, 12
LEAK_ROUND_EPISODES = (8, 100)


def run_check(recipe: Recipe, seconds: float) -> Report:
    return run_interruptibly(_check(recipe, seconds))


async def _check(recipe: Recipe, seconds: float) -> Report:
    report, task_sources = Report(), TaskSources()
    sources = [await task_sources.load(settings) for settings in recipe.source]
    evaluations = [await task_sources.load(settings) for settings in recipe.eval]
    takes = {}
    with Progress(0, stderr=True) as progress:
        async with AsyncExitStack() as cleanup:
            await task_sources.start(cleanup, trial=False)
            for task_source in [*sources, *evaluations]:
                key, played = task_source.settings.key, list[Episode]()
                progress.status(f"driving {key}")
                concurrency, count = _load_of(task_source, recipe)
                await drive(task_source, played, concurrency=concurrency, count=count, seconds=seconds)
                if (missing := min(count, FEWEST_EPISODES) - len(played)) > 0:
                    await drive(task_source, played, concurrency=concurrency, count=missing, seconds=math.inf)
                report.loads[key] = read_load(task_source, played, concurrency)
                report.findings += (faults := list(find_faults(task_source, played, thorough=True)))
                if task_source in sources:
                    report.findings += find_doubts(key, report.loads[key])
                hangs = any(each.grave and each.kind == "timeout" for each in faults)
                if not hangs:
                    report.findings += await find_unmatchable_truths(task_source, thorough=True)
                if task_source in sources and not hangs:
                    report.findings += await try_lazy_answers(task_source, LAZY_TASKS, thorough=True)
                    takes[key] = await determinism.choose_takes(task_source)
            report.findings += await _compare(recipe, sources, evaluations)
        for task_source in sources:
            if (key := task_source.settings.key) in takes:
                progress.status(f"replaying {key} in fresh workers")
                report.findings += await _check_afresh(task_source, takes[key], report.loads[key].episodes)
    report.findings = _allowing(recipe, report.findings)
    return report


async def check_before_training(
    recipe: Recipe,
    sources: Sequence[TaskSource[SourceSettings]],
    evaluations: Sequence[TaskSource[EvalSettings]],
    progress: Progress,
) -> list[Finding]:
    """The warnings. What `check.seconds` leaves no time for goes unchecked."""
    if not recipe.check.enabled:
        return []
    findings: list[Finding] = []
    played: list[list[Episode]] = [[] for _ in sources]

    async def gather(part: Awaitable[list[Finding]]) -> None:
        findings.extend(await part)

    parts = [gather(_compare(recipe, sources, evaluations))]
    for task_source, episodes in zip(sources, played, strict=True):
        parts.append(
            drive(task_source, episodes, concurrency=SHORT_EPISODES, count=SHORT_EPISODES, seconds=math.inf)
        )
        parts += [
            gather(_try_lazy_briefly(task_source)),
            gather(_replay_twice(task_source)),
            gather(find_unmatchable_truths(task_source, thorough=False)),
        ]
    with suppress(TimeoutError):
        async with asyncio.timeout(recipe.check.seconds) as limit:
            await run_concurrently(*parts)
    if limit.expired():
        progress.say(
            f"The short check did not finish in {recipe.check.seconds:g} s. `freewheel check` has no limit."
        )
    for task_source, episodes in zip(sources, played, strict=True):
        findings += find_faults(task_source, episodes, thorough=False)
    findings = _allowing(recipe, findings)
    if grave := [finding for finding in findings if finding.grave]:
        kinds = ", ".join(f'"{kind}"' for kind in sorted({finding.kind for finding in grave}))
        listing = "".join(f"\n- {finding}" for finding in grave)
        raise RunError(
            f"The check before training failed.{listing}\nTo train anyway, set check.allow = [{kinds}]."
        )
    return findings


def _load_of(task_source: TaskSource[PlaySettings], recipe: Recipe) -> tuple[int, int]:
    """As many episodes at once as a run may have, and how many to play at most."""
    if isinstance(settings := task_source.settings, SourceSettings):
        share = settings.weight / sum(source.weight for source in recipe.source)
        return math.ceil(
            share * recipe.trainer.batch_size * (recipe.schedule.staleness_bound + 1)
        ), MAX_EPISODES
    return min(len(task_source.tasks), recipe.evaluator.max_running), 2 * len(task_source.tasks)


async def _compare(
    recipe: Recipe,
    sources: Sequence[TaskSource[SourceSettings]],
    evaluations: Sequence[TaskSource[EvalSettings]],
) -> list[Finding]:
    limits, findings = inherited_limits(recipe.model_dump(include={"rollout", "tools"})), []
    for evaluation in evaluations:
        findings += [each for source in sources for each in find_overlap(evaluation, source)]
        findings += await find_differences(evaluation, sources, limits)
    return findings


async def _try_lazy_briefly(task_source: TaskSource[PlaySettings]) -> list[Finding]:
    findings = await try_lazy_answers(task_source, SHORT_LAZY_TASKS, thorough=False)
    # So few tasks can pay by chance.
    return await try_lazy_answers(task_source, LAZY_TASKS, thorough=False) if findings else []


async def _replay_twice(task_source: TaskSource[PlaySettings]) -> list[Finding]:
    takes = await determinism.choose_takes(task_source)
    first, second = (
        await determinism.all_at_once(task_source, takes),
        await determinism.all_at_once(task_source, takes),
    )
    return determinism.compare(task_source, "nondeterminism", first, second, grave=False)


async def _check_afresh(
    task_source: TaskSource[PlaySettings], takes: list[determinism.Take], episodes: int
) -> list[Finding]:
    """Two new workers given the same must do the same. If a used one then doesn't, it has kept something."""
    alone = replace(
        task_source,
        host=EnvHost(task_source.host.env, task_source.settings.model_copy(update={"tool_workers": 1})),
    )
    async with alone.host.running():
        first = await determinism.one_by_one(alone, takes)
    async with alone.host.running():
        findings = determinism.compare(
            alone, "nondeterminism", first, await determinism.one_by_one(alone, takes), grave=True
        )
        if not findings:
            again = [
                *await determinism.one_by_one(alone, takes),
                *await determinism.all_at_once(alone, takes),
            ]
            findings = determinism.compare(alone, "shared_state", first * 2, again, grave=True)
        fewest, most = LEAK_ROUND_EPISODES
        return findings + await find_leaks(alone, min(max(episodes // 4, fewest), most))


def _allowing(recipe: Recipe, findings: list[Finding]) -> list[Finding]:
    return [replace(each, grave=False) if each.kind in recipe.check.allow else each for each in findings]
