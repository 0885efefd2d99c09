"""Scores a run's stored episodes with the reward as it is now. The run folder is only read."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, field, replace

from freewheel.config.loading import load_recipe
from freewheel.config.recipe import Recipe
from freewheel.config.sections.rollout import PlaySettings
from freewheel.envs.loading import overrides
from freewheel.envs.runtime.episode_state import state_read_by_reward
from freewheel.envs.runtime.faults import EnvFault
from freewheel.envs.runtime.session import Session
from freewheel.errors import InputError, RunError
from freewheel.records import Episode, total_reward
from freewheel.rollout.task_source import TaskSource, TaskSources
from freewheel.rollout.turns import score
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.interrupts import run_interruptibly
from freewheel.store.episodes import EpisodeReader
from freewheel.store.folder import RunFolder

GROUPS_AT_ONCE = 8
CHANGED_AGENT = (
    "the agent computes its own reward, and has changed since. "
    'Move the reward to a class beside it (env = "file.py:Class")'
)


@dataclass
class Change:
    """An episode whose reward, or rank in its group, is different under the new reward."""

    id: int
    source: str
    group: int
    task_id: str
    old_reward: float
    new_reward: float
    old_rank: int
    new_rank: int
    """1 is the best of the group, and equal rewards share a rank."""


@dataclass
class Rescoring:
    """The comparison of old and new rewards, built up one group at a time."""

    episodes: int = 0
    groups: int = 0
    old_total: float = 0.0
    new_total: float = 0.0
    old_versions: set[str] = field(default_factory=set)
    new_versions: set[str] = field(default_factory=set)
    changes: list[Change] = field(default_factory=list)
    """The episodes whose reward or rank is not what it was."""
    unscored: Counter[str] = field(default_factory=Counter)

    def add(self, group: list[tuple[Episode, float, float]]) -> None:
        self.episodes += len(group)
        self.groups += bool(group)
        for episode, old, new in group:
            self.old_total += old
            self.new_total += new
            old_rank = 1 + sum(other > old for _, other, _ in group)
            new_rank = 1 + sum(other > new for _, _, other in group)
            if (old, old_rank) != (new, new_rank):
                self.changes.append(
                    Change(
                        episode.id,
                        episode.source,
                        episode.group,
                        episode.task.id,
                        old,
                        new,
                        old_rank,
                        new_rank,
                    )
                )


def rescore(folder: RunFolder, recipe: Recipe, source: str | None) -> Rescoring:
    return run_interruptibly(_rescore(folder, recipe, source))


async def _rescore(folder: RunFolder, recipe: Recipe, only: str | None) -> Rescoring:
    result = Rescoring()
    async with AsyncExitStack() as cleanup:
        reader = cleanup.enter_context(closing(EpisodeReader(folder.episodes)))
        wanted = [only] if only else reader.names("source")
        loader = TaskSources()
        task_sources = {
            settings.name: await loader.load(settings, with_tasks=False)
            for settings in recipe.source
            if settings.name in wanted
        }
        if not task_sources:
            raise InputError(f"The recipe has no source named {' or '.join(wanted) or 'as in the run'}.")
        await loader.start(cleanup, trial=False)
        episodes = _scorable(reader.scored(), task_sources, result)
        episodes = _of_unchanged_agents(episodes, task_sources, folder, result)
        groups = (list(group) for _, group in itertools.groupby(episodes, lambda episode: episode.group))

        async def work() -> None:
            for group in groups:
                scores = await asyncio.gather(
                    *(_score_again(episode, task_sources, result) for episode in group)
                )
                result.add([scored for scored in scores if scored])

        await run_concurrently(*(work() for _ in range(GROUPS_AT_ONCE)))
    if not result.episodes and result.unscored:
        cause = result.unscored.most_common(1)[0][0]
        advice = (
            " `reset` and the tools don't run here, so `reward` must read only `episode` and `self.info`."
        )
        raise RunError(
            f"No episode could be scored again: {cause}.{'' if cause == CHANGED_AGENT else advice}"
        )
    if not result.episodes:
        raise InputError(f"{folder.path} holds no scored episode.")
    result.changes.sort(key=lambda change: change.id)
    return result


def _scorable(
    episodes: Iterable[Episode], task_sources: Mapping[str, TaskSource[PlaySettings]], result: Rescoring
) -> Iterator[Episode]:
    """A reward that reads an episode's state would here read the state's defaults, and be wrong."""
    hosts = {name: task_source.host for name, task_source in task_sources.items()}
    state = {name: state_read_by_reward(host.env, host.sources.values()) for name, host in hosts.items()}
    for episode in episodes:
        names = state.get(episode.source)
        if names:
            read = ", ".join(f"self.{name}" for name in names)
            result.unscored[f"the reward of {episode.source} reads {read}, which is not stored"] += 1
        elif episode.source in task_sources:
            yield episode


def _of_unchanged_agents(
    episodes: Iterable[Episode],
    task_sources: Mapping[str, TaskSource[PlaySettings]],
    folder: RunFolder,
    result: Rescoring,
) -> Iterator[Episode]:
    """The parts that an agent returned can be given new weights, as long as it would still return them."""
    versions = {}
    for name, task_source in task_sources.items():
        if _scores_itself(task_source):
            versions[name] = _versions_under_stored_weights(task_source, folder)
    for episode in episodes:
        if episode.source in versions and episode.reward_version not in versions[episode.source]:
            result.unscored[CHANGED_AGENT] += 1
        else:
            yield episode


def _scores_itself(task_source: TaskSource[PlaySettings]) -> bool:
    return not overrides(task_source.host.env, "reward")


def _versions_under_stored_weights(task_source: TaskSource[PlaySettings], folder: RunFolder) -> set[str]:
    versions = set()
    for stored in load_recipe(folder.recipe, runs_episodes=False).source:
        if stored.name == task_source.settings.name:
            settings = task_source.settings.model_copy(update={"reward": stored.reward})
            as_stored = replace(task_source, settings=settings)
            versions = {as_stored.own_version, as_stored.version_at({})}
    return versions


async def _score_again(
    episode: Episode, task_sources: Mapping[str, TaskSource[PlaySettings]], result: Rescoring
) -> tuple[Episode, float, float] | None:
    task_source = task_sources[episode.source]
    old = episode.reward
    assert old is not None
    episode.reward = None
    try:
        new = await _reward(episode, task_source)
    except EnvFault as fault:
        result.unscored[str(fault)] += 1
        return None
    result.old_versions.add(str(episode.reward_version))
    result.new_versions.add(task_source.reward_version)
    return episode, old, new


async def _reward(episode: Episode, task_source: TaskSource[PlaySettings]) -> float:
    weights = task_source.settings.reward.weights
    if _scores_itself(task_source):
        return total_reward([value * weights.get(name, 1.0) for name, value in episode.reward_parts.items()])

    async def ask_environment(session: Session) -> float:
        await session.restore(episode)
        return await score(session, episode, weights)

    return await task_source.host.play(ask_environment, task_source.settings.episode_timeout)
