"""Plays BFCL's own answers, and empty ones, through the `bfcl` environment on every task.

python benchmarks/bfcl_answers.py [category ...]
"""

import asyncio
import sys
from collections import defaultdict
from contextlib import AsyncExitStack

from freewheel.config.loading import load_recipe
from freewheel.records import Episode
from freewheel.rollout.scripted import demonstration, play_script, saying
from freewheel.rollout.task_source import TaskSources

MAX_TURNS = 40


async def play(categories: list[str]) -> dict[str, list[tuple[Episode, Episode]]]:
    """By category, each task's episode with BFCL's answer and its episode with empty turns."""
    overrides = {"source.0.options": {"categories": categories}, "source.0.split": "all"}
    settings = load_recipe("bfcl", overrides | {"source.0.max_turns": MAX_TURNS}).source[0]
    task_sources = TaskSources()
    task_source = await task_sources.load(settings)
    played = defaultdict(list)
    async with AsyncExitStack() as cleanup:
        await task_sources.start(cleanup, trial=False)
        for task in task_source.tasks:
            own = Episode(task)
            empty = Episode(task)
            await play_script(task_source, own, demonstration, scored=True)
            await play_script(task_source, empty, saying([""] * MAX_TURNS), scored=True)
            played[task["category"]].append((own, empty))
    return played


def main() -> None:
    played = asyncio.run(play(sys.argv[1:] or ["single_turn", "multi_turn"]))
    print("| Category | Tasks | BFCL's answer scores 1 | An empty answer scores 1 | Failed episodes |")
    print("| --- | --- | --- | --- | --- |")
    for category, pairs in played.items():
        own_passes = sum(own.reward == 1 for own, _ in pairs)
        empty_passes = sum(empty.reward == 1 for _, empty in pairs)
        failures = sum(episode.error is not None for pair in pairs for episode in pair)
        print(f"| `{category}` | {len(pairs)} | {own_passes} | {empty_passes} | {failures} |")
    print("\nAnswers that are rejected:")
    for pairs in played.values():
        for own, _ in pairs:
            if own.reward != 1:
                print(f"- {own.task.id}: {own.error or own.info['mistake']}")
    print("\nMulti-turn answers with a call that their own schema refuses:")
    for category, pairs in played.items():
        for own, _ in pairs if category.startswith("multi_turn") else ():
            for call in own.tool_calls:
                if not call.valid:
                    print(f"- {own.task.id}: {call.result:.200}")


if __name__ == "__main__":
    main()
