"""From a batch of episodes to the record that decides a training step."""

import random
from collections.abc import Sequence

from freewheel.algorithms.lengths import overlong_share
from freewheel.config.recipe import Recipe
from freewheel.records import Episode, SequenceId, StepRecord, total_reward
from freewheel.trainer.plan import informative_episodes, partition_micro_batches, partition_minibatches


def plan_step(
    recipe: Recipe, step: int, episodes: Sequence[Episode], threads: int, lr_factor: float
) -> StepRecord:
    settings, seed = recipe.trainer, recipe.run.seed * 2**24 + step
    algorithm, groups = recipe.algorithm, [episode.group for episode in episodes]
    rewards = [list(episode.turn_rewards) for episode in episodes]
    if algorithm.shuffle_rewards:
        totals = random.Random(seed).sample([total_reward(each) for each in rewards], len(rewards))
        rewards = [[0.0] * (len(each) - 1) + [total] for each, total in zip(rewards, totals, strict=True)]
    if algorithm.overlong_penalty:
        for episode, turn_rewards in zip(episodes, rewards, strict=True):
            turn_rewards[-1] -= algorithm.overlong_penalty * _overlong(recipe, episode)
    useful = informative_episodes(groups, [*map(total_reward, rewards)])
    # Whitening moves a tied group's advantages off zero, unless all are zero.
    if algorithm.learns_from_ties or (algorithm.advantage == "reinforce++" and useful):
        useful = range(len(episodes))
    traces = [episode.traces for episode in episodes]
    minibatches = partition_minibatches(groups, settings.minibatches, settings.epochs, seed)
    updates = [
        partition_micro_batches(
            traces,
            [each for each in minibatch if each in useful],
            groups,
            settings.micro_batch_tokens,
            settings.ranks,
        )
        for minibatch in minibatches
    ]
    scale = settings.lr_scale(step, recipe.run.steps) * lr_factor
    budget = algorithm.normalizer_tokens or recipe.rollout.max_turn_tokens
    constant = {"normalizer_tokens": budget} if algorithm.normalizer == "constant" else {}
    return StepRecord(
        step=step,
        episodes=[episode.id for episode in episodes],
        groups=groups,
        rewards=rewards,
        updates=updates,
        minibatches=minibatches,
        lr_scale=scale,
        lr=settings.lr * scale,
        temperature=recipe.rollout.temperature,
        seed=seed,
        threads=threads,
        probe=_choose_probe(updates, episodes, version=step - 1),
        settings={"trainer": settings.model_dump(), "algorithm": algorithm.model_dump() | constant},
    )


def _overlong(recipe: Recipe, episode: Episode) -> float:
    if episode.ending == "max_tokens":
        return 1.0
    source = next(each for each in recipe.source if each.name == episode.source)
    return overlong_share(
        episode.traces, source.max_turn_tokens, source.max_episode_tokens, recipe.algorithm.overlong_share
    )


def _choose_probe(
    updates: list[list[list[SequenceId]]], episodes: Sequence[Episode], version: int
) -> SequenceId | None:
    """A sequence to measure mismatch on, unless the first update has tokens that `version` sampled."""
    first = [name for names in next(filter(None, updates), []) for name in names]
    if not first:
        return (0, 0) if episodes else None
    traces = {name: episodes[name[0]].traces[name[1]] for name in first}
    deciding = (
        trace.versions[trace.action_mask.index(1) if trace.routes else trace.turn_ends[-1] - 1]
        for trace in traces.values()
    )
    if version in deciding:
        return None
    return min(first, key=lambda name: traces[name].turn_ends[0])
