"""Scores a model on a recipe's evaluations, outside any run."""

import itertools
from contextlib import AsyncExitStack

from freewheel.commands.frozen_model import frozen_model
from freewheel.config.recipe import Recipe
from freewheel.errors import InputError, RunError
from freewheel.monitoring.eval_scores import score
from freewheel.rollout.eval_episodes import play_all
from freewheel.runtime.interrupts import run_interruptibly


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
            result = score(episodes, settings)
            if "reward" not in result.metrics:
                raise RunError(result.failures)
            for note in filter(None, (result.failures, result.question)):
                frozen.progress.say(note)
            scores[settings.name] = result.metrics
        return scores
