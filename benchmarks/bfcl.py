"""A `bfcl` run's greedy accuracy before and after training, by category, with paired 95% intervals.

Single-turn scores come from the run's own evaluation `val`. Whatever the run did not score is played now,
with the starting model and the last checkpoint, and kept in the cache folder.
"""

import argparse
import asyncio
import hashlib
import json
import math
from contextlib import AsyncExitStack, closing
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from measure import print_header, print_row

from freewheel.cache import cache_root
from freewheel.commands.frozen_model import frozen_model
from freewheel.config.loading import load_recipe
from freewheel.config.recipe import Recipe
from freewheel.envs.builtin.bfcl.env import Bfcl
from freewheel.monitoring.eval_scores import Z_95
from freewheel.records import Episode
from freewheel.runtime.concurrency import run_concurrently
from freewheel.store.episodes import EpisodeReader
from freewheel.store.files import write_json
from freewheel.store.folder import RunFolder

Results = dict[str, dict[str, Any]]
"""By task: its category, its reward and the number of calls made. A failed episode scores 0."""
MULTI_TURN = {
    "eval.val.options": {"categories": ["multi_turn"], "max_characters": 1_000_000},
    "eval.val.max_turns": 160,
    "eval.val.max_episode_tokens": 32768,
    "eval.val.episode_timeout": 36000.0,
    "eval.val.tool_max_output": 1_000_000,
    "evaluator.cache_gb": 2.0,
    "evaluator.max_running": 4,
}


def result(task: Any, reward: float | None, calls: list[Any], error: str | None) -> dict[str, Any]:
    return {"category": task["category"], "reward": reward or 0.0, "calls": len(calls), "error": error}


def stored(run: RunFolder, step: int) -> Results:
    with closing(EpisodeReader(run.episodes)) as reader:
        rows = reader.rows(evaluation="val", step=step)
        return {
            row["task_id"]: result(row["task"], row["reward"], row["tool_calls"], row["error"])
            for row in rows
        }


def played(model: str, overrides: dict[str, Any]) -> Results:
    recipe = load_recipe("bfcl", overrides | {"model.name": model})
    key = model + recipe.eval[0].model_dump_json(include={"options", "max_turns", "max_turn_tokens"})
    if Path(model).is_dir():
        key += str(Path(model).stat().st_mtime)
    path = cache_root() / "bfcl" / f"scores-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    settings = recipe.eval[0]
    ids = [row["id"] for row in Bfcl.tasks(settings.split, settings.options)[: settings.max_tasks]]
    if not results.keys() >= set(ids):
        asyncio.run(play(recipe, results, path))
    return {id: results[id] for id in ids}


async def play(recipe: Recipe, results: Results, path: Path) -> None:
    """Plays the tasks that `results` lacks, and saves it after each, since this can take hours."""
    settings = recipe.eval[0]
    async with AsyncExitStack() as cleanup:
        frozen = await frozen_model(recipe, [(settings, settings)], cleanup)
        runner = frozen.runners[0]
        left = enumerate(task for task in runner.task_source.tasks if task.id not in results)

        async def play_some() -> None:
            for number, task in left:
                episode = Episode(task, number, settings.name, number)
                await runner.play(episode, frozen.router)
                results[task.id] = result(task, episode.reward, episode.tool_calls, episode.error)
                write_json(path, results)

        await frozen.serve(run_concurrently(*(play_some() for _ in range(frozen.concurrency))))


def count_failures(results: Results) -> int:
    return sum(outcome["error"] is not None for outcome in results.values())


def print_comparison(before: Results, after: Results) -> None:
    if before.keys() != after.keys():
        raise SystemExit("The two evaluations are of different tasks.")
    print_header(
        "Category", "Tasks", "Before", "After", "Won", "Lost", "Change (95% interval)", "Makes a call"
    )
    categories = dict.fromkeys(outcome["category"] for outcome in before.values())
    for category in [None, *categories]:
        ids = [id for id, outcome in before.items() if category in (None, outcome["category"])]
        changes = [after[id]["reward"] - before[id]["reward"] for id in ids]
        change = fmean(changes)
        reach = Z_95 * stdev(changes) / math.sqrt(len(ids)) if len(ids) > 1 else math.inf
        print_row(
            f"`{category}`" if category else "All",
            len(ids),
            *(f"{fmean(side[id]['reward'] for id in ids):.3f}" for side in (before, after)),
            changes.count(1),
            changes.count(-1),
            f"{change:+.3f} ({max(-1, change - reach):+.3f} to {min(1, change + reach):+.3f})",
            " to ".join(f"{fmean(side[id]['calls'] > 0 for id in ids):.2f}" for side in (before, after)),
        )
    failures = [count_failures(side) for side in (before, after)]
    print(f"\nFailed episodes: {failures[0]} before and {failures[1]} after.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--multi-turn", type=int, default=144, help="how many held-out tasks; 0 for none")
    parser.add_argument("--threads", type=int, help="for the tasks that are played now")
    arguments = parser.parse_args()
    run = RunFolder(arguments.run.absolute())
    recipe = load_recipe(run.path)
    models = [recipe.model.name, str(run.checkpoints.find(recipe.run.steps))]
    overrides = {"evaluator.threads": arguments.threads} if arguments.threads else {}
    steps = [0, recipe.run.steps]
    print_comparison(
        *(stored(run, step) or played(model, overrides) for step, model in zip(steps, models, strict=True))
    )
    if arguments.multi_turn:
        overrides |= MULTI_TURN | {"eval.val.max_tasks": arguments.multi_turn}
        print_comparison(*(played(model, overrides) for model in models))


if __name__ == "__main__":
    main()
