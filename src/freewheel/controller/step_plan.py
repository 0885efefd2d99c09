"""From a batch of episodes to the record that decides a training step."""

import random
from collections.abc import Collection, Sequence

from freewheel.algorithms.lengths import overlong_share
from freewheel.algorithms.observations import label_observations
from freewheel.config.recipe import Recipe
from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.records import Episode, SequenceId, StepRecord, Trace, total_reward
from freewheel.trainer.plan import informative_episodes, partition_micro_batches, partition_minibatches


def plan_step(
    recipe: Recipe, step: int, episodes: Sequence[Episode], threads: int, lr_factor: float
) -> StepRecord:
    settings = recipe.trainer
    seed = recipe.run.seed * 2**24 + step
    groups = [episode.group for episode in episodes]
    traces = [episode.traces for episode in episodes]
    rewards = _shaped_rewards(recipe, episodes, seed)
    with_gradient = _episodes_with_gradient(recipe.algorithm, groups, rewards)
    minibatches = partition_minibatches(groups, settings.minibatches, settings.epochs, seed)
    updates = []
    for minibatch in minibatches:
        trained = [index for index in minibatch if index in with_gradient]
        updates.append(
            partition_micro_batches(traces, trained, groups, settings.micro_batch_tokens, settings.ranks)
        )
    lr_scale = settings.lr_scale(step, recipe.run.steps) * lr_factor
    algorithm = recipe.algorithm.model_dump()
    if recipe.algorithm.normalizer == "constant":
        algorithm["normalizer_tokens"] = recipe.algorithm.normalizer_tokens or recipe.rollout.max_turn_tokens
    needs_observations = recipe.algorithm.advantage_spec.needs_observations
    return StepRecord(
        step=step,
        episodes=[episode.id for episode in episodes],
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
        observations=label_observations(episodes) if needs_observations else None,
    )


def _shaped_rewards(recipe: Recipe, episodes: Sequence[Episode], seed: int) -> list[list[float]]:
    """For each episode, the reward of each turn as the trainer gets it."""
    algorithm = recipe.algorithm
    rewards = [list(episode.turn_rewards) for episode in episodes]
    if algorithm.shuffle_rewards:
        totals = [total_reward(turn_rewards) for turn_rewards in rewards]
        shuffled = random.Random(seed).sample(totals, len(totals))
        rewards = [
            [0.0] * (episode.turns - 1) + [total] for episode, total in zip(episodes, shuffled, strict=True)
        ]
    if algorithm.overlong_penalty:
        for episode, turn_rewards in zip(episodes, rewards, strict=True):
            turn_rewards[-1] -= algorithm.overlong_penalty * _overlong(recipe, episode)
    return rewards


def _overlong(recipe: Recipe, episode: Episode) -> float:
    if episode.ending == "max_tokens":
        return 1.0
    source = next(source for source in recipe.source if source.name == episode.source)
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
    return trace.own_versions[trace.turn_ends[-1] - 1 - trace.inherited]
