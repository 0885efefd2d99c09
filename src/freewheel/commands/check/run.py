"""`freewheel check`, and the few seconds of it that come before training."""

import asyncio
import math
from collections.abc import Awaitable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

from freewheel.commands.check import determinism
from freewheel.commands.check.answer_keys import find_unmatchable_truths
from freewheel.commands.check.findings import Finding, LoadStats, Report
from freewheel.commands.check.leaks import find_leaks
from freewheel.commands.check.parity import find_differences, find_overlap
from freewheel.commands.check.reward_hacks import try_lazy_answers
from freewheel.commands.check.stress import find_faults, find_tool_warnings, load_stats, run_under_load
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

SHORT_EPISODES = 16
MIN_EPISODES = 32
MAX_EPISODES = 20_000
SHORT_LAZY_TASKS = 3
LAZY_TASKS = 12
LEAK_ROUND_EPISODES = (8, 100)


def run_check(recipe: Recipe, seconds: float) -> Report:
    return run_interruptibly(_check(recipe, seconds))


async def _check(recipe: Recipe, seconds: float) -> Report:
    report = Report()
    task_sources = TaskSources()
    sources = [await task_sources.load(settings) for settings in recipe.source]
    evaluations = [await task_sources.load(settings) for settings in recipe.eval]
    cases = {}
    with Progress(0, stderr=True) as progress:
        async with AsyncExitStack() as cleanup:
            await task_sources.start(cleanup, trial=False)
            for task_source in [*sources, *evaluations]:
                key = task_source.settings.key
                progress.status(f"running {key} under load")
                report.loads[key], faults = await _check_under_load(task_source, recipe, seconds)
                report.findings += faults
                if task_source in sources:
                    report.findings += find_tool_warnings(key, report.loads[key])
                if any(fault.is_error and fault.kind == "timeout" for fault in faults):
                    continue  # the other checks would hang too
                report.findings += await find_unmatchable_truths(task_source, thorough=True)
                if task_source in sources:
                    report.findings += await try_lazy_answers(task_source, LAZY_TASKS, thorough=True)
                    cases[key] = await determinism.choose_cases(task_source)
            report.findings += await _compare_evaluations(recipe, sources, evaluations)
        for task_source in sources:
            key = task_source.settings.key
            if key in cases:
                progress.status(f"replaying {key} in fresh workers")
                episodes = report.loads[key].episodes
                report.findings += await _check_in_fresh_workers(task_source, cases[key], episodes)
    report.findings = _downgrade_allowed(recipe, report.findings)
    return report


async def _check_under_load(
    task_source: TaskSource[PlaySettings], recipe: Recipe, seconds: float
) -> tuple[LoadStats, list[Finding]]:
    played: list[Episode] = []
    concurrency, count = _load_size(task_source, recipe)
    await run_under_load(task_source, played, concurrency=concurrency, count=count, seconds=seconds)
    missing = min(count, MIN_EPISODES) - len(played)
    if missing > 0:
        await run_under_load(task_source, played, concurrency=concurrency, count=missing, seconds=math.inf)
    return load_stats(task_source, played, concurrency), list(find_faults(task_source, played, thorough=True))


async def check_before_training(
    recipe: Recipe,
    sources: Sequence[TaskSource[SourceSettings]],
    evaluations: Sequence[TaskSource[EvalSettings]],
    progress: Progress,
) -> list[Finding]:
    """Raises on an error, and returns the warnings. What doesn't fit in `check.seconds` is not checked."""
    if not recipe.check.enabled:
        return []
    findings: list[Finding] = []
    played: list[list[Episode]] = [[] for _ in sources]

    async def gather(part: Awaitable[list[Finding]]) -> None:
        findings.extend(await part)

    parts = [gather(_compare_evaluations(recipe, sources, evaluations))]
    for task_source, episodes in zip(sources, played, strict=True):
        parts.append(
            run_under_load(
                task_source, episodes, concurrency=SHORT_EPISODES, count=SHORT_EPISODES, seconds=math.inf
            )
        )
        parts += [
            gather(_short_lazy_check(task_source)),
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
    findings = _downgrade_allowed(recipe, findings)
    errors = [finding for finding in findings if finding.is_error]
    if errors:
        kinds = sorted({f'"{finding.kind}"' for finding in errors})
        listing = "".join(f"\n- {finding}" for finding in errors)
        has_traceback = any(finding.traceback for finding in errors)
        hint = "`freewheel check` shows the traceback. " if has_traceback else ""
        raise RunError(
            f"The check before training failed.{listing}\n{hint}"
            f"To train anyway, set check.allow = [{', '.join(kinds)}]."
        )
    return findings


def _load_size(task_source: TaskSource[PlaySettings], recipe: Recipe) -> tuple[int, int]:
    """The load test's concurrency, which is the most that a run may have, and its limit on episodes."""
    settings = task_source.settings
    if isinstance(settings, SourceSettings):
        share = settings.weight / sum(source.weight for source in recipe.source)
        most_in_flight = recipe.trainer.batch_size * (recipe.schedule.staleness_bound + 1)
        return math.ceil(share * most_in_flight), MAX_EPISODES
    return min(len(task_source.tasks), recipe.evaluator.max_running), 2 * len(task_source.tasks)


async def _compare_evaluations(
    recipe: Recipe,
    sources: Sequence[TaskSource[SourceSettings]],
    evaluations: Sequence[TaskSource[EvalSettings]],
) -> list[Finding]:
    limits = inherited_limits(recipe.model_dump(include={"rollout", "tools"}))
    findings = []
    for evaluation in evaluations:
        for source in sources:
            findings += find_overlap(evaluation, source)
        findings += await find_differences(evaluation, sources, limits)
    return findings


async def _short_lazy_check(task_source: TaskSource[PlaySettings]) -> list[Finding]:
    findings = await try_lazy_answers(task_source, SHORT_LAZY_TASKS, thorough=False)
    # On so few tasks an answer can score by chance, so confirm it on more.
    return await try_lazy_answers(task_source, LAZY_TASKS, thorough=False) if findings else []


async def _replay_twice(task_source: TaskSource[PlaySettings]) -> list[Finding]:
    cases = await determinism.choose_cases(task_source)
    first = await determinism.all_at_once(task_source, cases)
    second = await determinism.all_at_once(task_source, cases)
    return determinism.compare(task_source, "nondeterminism", first, second, is_error=False)


async def _check_in_fresh_workers(
    task_source: TaskSource[PlaySettings], cases: list[determinism.Case], episodes: int
) -> list[Finding]:
    """Two new workers must give the same results. If a used one then doesn't, it has kept some state."""
    settings = task_source.settings.model_copy(update={"tool_workers": 1})
    alone = replace(task_source, host=EnvHost(task_source.host.env, settings))
    async with alone.host.running():
        first = await determinism.one_by_one(alone, cases)
    async with alone.host.running():
        second = await determinism.one_by_one(alone, cases)
        findings = determinism.compare(alone, "nondeterminism", first, second, is_error=True)
        if not findings:
            again = [
                *await determinism.one_by_one(alone, cases),
                *await determinism.all_at_once(alone, cases),
            ]
            findings = determinism.compare(alone, "shared_state", first * 2, again, is_error=True)
        fewest, most = LEAK_ROUND_EPISODES
        return findings + await find_leaks(alone, min(max(episodes // 4, fewest), most))


def _downgrade_allowed(recipe: Recipe, findings: list[Finding]) -> list[Finding]:
    return [
        replace(finding, is_error=False) if finding.kind in recipe.check.allow else finding
        for finding in findings
    ]
