"""Scores a model on a recipe's evaluations, outside any run."""

import itertools
from contextlib import AsyncExitStack, closing
from pathlib import Path

from freewheel.commands.frozen_model import frozen_model
from freewheel.config.recipe import Recipe
from freewheel.errors import InputError, RunError
from freewheel.monitoring.eval_scores import score
from freewheel.rollout.eval_episodes import play_all
from freewheel.runtime.interrupts import run_interruptibly
from freewheel.store.episodes import EpisodeReader
from freewheel.store.folder import RunFolder


def run_evaluation(recipe: Recipe) -> dict[str, dict[str, float]]:
    """The scores of each evaluation, by its name."""
    if not recipe.eval:
        raise InputError('The recipe has no evaluation. Add an [[eval]] table with tasks = "val.jsonl".')
    return run_interruptibly(_evaluate(recipe))


async def _evaluate(recipe: Recipe) -> dict[str, dict[str, float]]:
    async with AsyncExitStack() as cleanup:
        frozen = await frozen_model(recipe, [(settings, settings) for settings in recipe.eval], cleanup)
        scores = {}
        for settings, runner in zip(recipe.eval, frozen.runners, strict=True):
            frozen.progress.status(f"evaluating {settings.name}")
            episodes = await frozen.serve(
                play_all(settings, runner, frozen.router, itertools.count(), frozen.concurrency)
            )
            has_failures = any(episode.error for episode in episodes)
            lowest = _lowest_stored_reward(recipe, settings.name) if has_failures else 0.0
            result = score(episodes, settings, lowest)
            if "reward" not in result.metrics:
                raise RunError(result.failures)
            for note in filter(None, (result.failures, result.question)):
                frozen.progress.say(note)
            scores[settings.name] = result.metrics
        return scores


def _lowest_stored_reward(recipe: Recipe, evaluation: str) -> float:
    """What a failure counted as in the recipe's run, whose earlier weights gave wrong answers too."""
    assert recipe.run.dir  # loading a recipe fills it in
    folder = RunFolder(Path(recipe.run.dir))
    if not folder.is_run:
        return 0.0
    with closing(EpisodeReader(folder.episodes)) as reader:
        return reader.lowest_reward(evaluation)
