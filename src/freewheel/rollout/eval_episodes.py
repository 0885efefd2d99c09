"""Plays an evaluation's tasks under one set of weights, and again those whose episodes fail."""

from collections.abc import Awaitable, Callable, Iterator, Sequence

from freewheel.config.sections.rollout import EvalSettings
from freewheel.records import Episode
from freewheel.rollout.recorded import RecordedReplies, Sampler
from freewheel.rollout.runner import PromptTooLong, RolloutRunner
from freewheel.runtime.concurrency import run_concurrently

CONTROLS = 2
"""How many episodes that worked are played again, to see whether an environment is down."""


async def play_all(
    settings: EvalSettings, runner: RolloutRunner, router: Sampler, ids: Iterator[int], concurrency: int
) -> list[Episode]:
    episodes = [
        Episode(task, next(ids), settings.source or settings.name, group)
        for group, task in enumerate(runner.task_source.tasks)
        for _ in range(settings.samples)
    ]
    await _for_each(episodes, lambda episode: _play(episode, runner, router), concurrency)
    return await replay_failed(episodes, runner, router, concurrency)


async def replay_failed(
    episodes: Sequence[Episode], runner: RolloutRunner, router: Sampler, concurrency: int
) -> list[Episode]:
    by_id = {episode.id: episode for episode in episodes}

    async def replay(episode: Episode) -> None:
        by_id[episode.id] = await _replay(episode, runner, router)

    await _for_each([episode for episode in episodes if episode.has_failed], replay, concurrency)
    return list(by_id.values())


async def is_down(
    failed: Sequence[Episode], scored: Sequence[Episode], runner: RolloutRunner, router: Sampler
) -> bool:
    """Whether episodes that worked now fail too, with the same replies. The policy is then not the cause."""
    failed_tools = {call.name for episode in failed for call in episode.tool_calls if call.fault}
    callers = [episode for episode in scored if _calls_any(episode, failed_tools)]
    controls = (callers or scored)[:CONTROLS]
    for control in controls:
        if not (await _replay(control, runner, router)).has_failed:
            return False
    return bool(controls)


def _calls_any(episode: Episode, tools: set[str]) -> bool:
    return any(call.name in tools for call in episode.tool_calls)


async def _replay(first: Episode, runner: RolloutRunner, router: Sampler) -> Episode:
    again = Episode(first.task, first.id, first.source, first.group)
    await _play(again, runner, RecordedReplies(first.traces, router))
    again.restarts += first.restarts + 1
    return again


async def _play(episode: Episode, runner: RolloutRunner, router: Sampler) -> None:
    try:
        await runner.play(episode, router)
    except PromptTooLong as error:
        episode.error = str(error)


async def _for_each(
    episodes: Sequence[Episode], work: Callable[[Episode], Awaitable[None]], concurrency: int
) -> None:
    left = iter(episodes)

    async def work_on_some() -> None:
        for episode in left:
            await work(episode)

    if episodes:
        await run_concurrently(*(work_on_some() for _ in range(min(concurrency, len(episodes)))))
