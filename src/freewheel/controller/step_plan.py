"""From a batch of episodes to the record that decides a training step."""

import random
from collections.abc import Collection, Sequence
from dataclasses import replace

from freewheel.algorithms.lengths import overlong_share
from freewheel.algorithms.observations import label_observations
from freewheel.config.recipe import Recipe
from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.config.sections.rollout import PlaySettings
from freewheel.episode_tree import baseline_groups, trained_episodes, with_parent_rewards
from freewheel.records import Episode, SequenceId, StepRecord, Trace, total_reward
from freewheel.trainer.plan import informative_episodes, partition_micro_batches, partition_minibatches


def plan_step(
    recipe: Recipe, step: int, batch: Sequence[Episode], threads: int, lr_factor: float
) -> StepRecord:
    settings = recipe.trainer
    seed = recipe.run.seed * 2**24 + step
    episodes = trained_episodes(batch)
    groups = baseline_groups(episodes)
    roles = _number_roles(episodes)
    traces = [episode.traces for episode in episodes]
    rewards = _shaped_rewards(recipe, episodes, roles, seed)
    with_gradient = _episodes_with_gradient(recipe.algorithm, groups, rewards)
    taught = {index for index, own in enumerate(traces) if any(trace.teacher_logprobs for trace in own)}
    with_gradient = taught.union(with_gradient if recipe.algorithm.learns_without_teacher else ())
    root_groups = [episode.group for episode in episodes]  # so that an update has whole trees
    minibatches = partition_minibatches(root_groups, settings.minibatches, settings.epochs, seed)
    updates = []
    for minibatch in minibatches:
        trained = [index for index in minibatch if index in with_gradient]
        updates.append(
            partition_micro_batches(traces, trained, groups, settings.micro_batch_tokens, settings.mesh.data)
        )
    lr_scale = settings.lr_scale(step, recipe.run.steps) * lr_factor
    algorithm = recipe.algorithm.model_dump()
    if recipe.algorithm.normalizer == "constant":
        algorithm["normalizer_tokens"] = recipe.algorithm.normalizer_tokens or recipe.rollout.max_turn_tokens
    needs_observations = recipe.algorithm.advantage_spec.needs_observations
    regrouped = [replace(episode, group=group) for episode, group in zip(episodes, groups, strict=True)]
    return StepRecord(
        step=step,
        episodes=[episode.id for episode in batch],
        groups=groups,
        rewards=rewards,
        updates=updates,
        minibatches=minibatches,
        lr_scale=lr_scale,
        lr=settings.lr * lr_scale,
        temperature=recipe.rollout.temperature,
        seed=seed,
        threads=threads,
        probe=_choose_probe(updates, episodes, version=step - 1),
        settings={"trainer": settings.model_dump(), "algorithm": algorithm},
        observations=label_observations(regrouped) if needs_observations else None,
        roles=roles if any(roles) else None,
    )


def _number_roles(episodes: Sequence[Episode]) -> list[int]:
    """The roots of all sources are one role."""
    numbers = {"": 0}
    return [numbers.setdefault(episode.agent and episode.role, len(numbers)) for episode in episodes]


def _shaped_rewards(
    recipe: Recipe, episodes: Sequence[Episode], roles: list[int], seed: int
) -> list[list[float]]:
    """For each episode, the reward of each turn as the trainer gets it."""
    algorithm = recipe.algorithm
    rewards = _with_parent_rewards(recipe, episodes)
    if algorithm.shuffle_rewards:
        shuffler = random.Random(seed)
        for role in sorted(set(roles)):
            own = [turn_rewards for turn_rewards, other in zip(rewards, roles, strict=True) if other == role]
            totals = [total_reward(turn_rewards) for turn_rewards in own]
            for turn_rewards, total in zip(own, shuffler.sample(totals, len(totals)), strict=True):
                turn_rewards[:] = [0.0] * (len(turn_rewards) - 1) + [total]
    if algorithm.overlong_penalty:
        for episode, turn_rewards in zip(episodes, rewards, strict=True):
            turn_rewards[-1] -= algorithm.overlong_penalty * _overlong(recipe, episode)
    return rewards


def _with_parent_rewards(recipe: Recipe, episodes: Sequence[Episode]) -> list[list[float]]:
    """It is added only now, since a root's reward is final only once its group has ended."""
    parent_weights = {source.name: source.parent_weights for source in recipe.source}
    rewards: dict[int, list[float]] = {}
    for root in (episode for episode in episodes if not episode.agent):
        rewards |= with_parent_rewards(root, parent_weights.get(root.source, {}))
    return [rewards[id(episode)] for episode in episodes]


def _settings_of(recipe: Recipe, episode: Episode) -> PlaySettings:
    """`request_attempts` may have had a source play a sub-episode, with no sub-agent of that name."""
    sources = {source.name: source for source in recipe.source}
    return sources[episode.source].agents.get(episode.agent) or sources[episode.agent or episode.source]


def _overlong(recipe: Recipe, episode: Episode) -> float:
    if episode.ending == "max_tokens":
        return 1.0
    source = _settings_of(recipe, episode)
    return overlong_share(
        episode.traces, source.max_turn_tokens, source.max_episode_tokens, recipe.algorithm.overlong_share
    )


def _episodes_with_gradient(
    algorithm: AlgorithmSettings, groups: list[int], rewards: list[list[float]]
) -> Collection[int]:
    totals = [total_reward(turn_rewards) for turn_rewards in rewards]
    informative = informative_episodes(groups, totals)
    # Whitening moves a tied group's advantages off zero, unless all are zero.
    if algorithm.learns_from_ties or (algorithm.advantage_spec.whitens and informative):
        return range(len(groups))
    return informative


def _choose_probe(
    updates: list[list[list[SequenceId]]], episodes: Sequence[Episode], version: int
) -> SequenceId | None:
    """A sequence to measure mismatch on, unless the first update has tokens that `version` sampled."""
    first_update = next((update for update in updates if update), [])
    traces: dict[SequenceId, Trace] = {}
    for micro_batch in first_update:
        for episode_index, trace_index in micro_batch:
            traces[episode_index, trace_index] = episodes[episode_index].traces[trace_index]
    if not traces:
        return (0, 0) if episodes else None
    if any(_measurable_version(trace) == version for trace in traces.values()):
        return None
    return min(traces, key=lambda sequence: traces[sequence].turn_ends[0])


def _measurable_version(trace: Trace) -> int:
    """A trace's newest version, or with recorded routes its oldest, since later tokens depend on them."""
    if trace.route_width:
        return trace.routes_version
    return trace.last_version
