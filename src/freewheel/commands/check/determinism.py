"""Plays the same turns on the same task again, to find chance and state that episodes share."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

from freewheel.chat.hermes import format_turn
from freewheel.chat.transcript import is_trained_turn
from freewheel.commands.check.findings import Finding
from freewheel.commands.check.generated_calls import made_up_script
from freewheel.config.sections.rollout import PlaySettings
from freewheel.config.sections.run import FindingKind
from freewheel.envs.loading import overrides
from freewheel.records import Episode, Task
from freewheel.rollout.scripted import Script, demonstration, play_script, saying
from freewheel.rollout.task_source import TaskSource

TASKS = 3
MENDS: dict[FindingKind, str] = {
    "nondeterminism": (
        "Seed every random choice from the task, and keep clocks and files that outlive an episode out of "
        "results, or a group's rewards differ for reasons that the model can't learn."
    ),
    "shared_state": "Make an episode's state anew in `reset`. Keep none in the class or a global.",
}


@dataclass(frozen=True)
class Take:
    task: Task
    script: Script


async def choose_takes(task_source: TaskSource[PlaySettings]) -> list[Take]:
    tasks = task_source.tasks[:TASKS]
    seeds = range(max(TASKS, len(task_source.host.tools)))
    takes = [
        Take(task := tasks[seed % len(tasks)], made_up_script(task_source, task, seed)) for seed in seeds
    ]
    for task in tasks if overrides(task_source.host.env, "demonstrate") else ():
        await play_script(task_source, episode := Episode(task), demonstration, scored=False)
        if not episode.error:
            turns = [format_turn(each) for each in episode.messages if is_trained_turn(each)]
            takes.append(Take(task, saying(turns)))
    return takes


async def one_by_one(task_source: TaskSource[PlaySettings], takes: Sequence[Take]) -> list[Episode]:
    return [await _play(task_source, take) for take in takes]


async def all_at_once(task_source: TaskSource[PlaySettings], takes: Sequence[Take]) -> list[Episode]:
    return await asyncio.gather(*(_play(task_source, take) for take in takes))


def compare(
    task_source: TaskSource[PlaySettings],
    kind: FindingKind,
    first: Sequence[Episode],
    second: Sequence[Episode],
    *,
    grave: bool,
) -> list[Finding]:
    for one, other in zip(first, second, strict=True):
        if one.error or other.error:
            continue  # faults have findings of their own
        for before, after in zip(_seen_in(one), _seen_in(other), strict=False):
            if before != after:
                start = max(0, sum(takewhile(bool, map(eq, before, after))) - 30)
                when = "in two fresh workers" if kind == "nondeterminism" and grave else "when played again"
                texts = f"{before[start:]!r:.90} and {after[start:]!r:.90}"
                seen = f"the same turns on task {one.task.id} gave {texts} {when}"
                mend = MENDS[kind] if grave else "`freewheel check` tells chance from shared state."
                return [Finding(kind, task_source.settings.key, seen, mend, grave)]
    return []


async def _play(task_source: TaskSource[PlaySettings], take: Take) -> Episode:
    episode = Episode(take.task)
    await play_script(task_source, episode, take.script, scored=task_source.settings.reward.judge is None)
    return episode


def _seen_in(episode: Episode) -> list[str]:
    tools = f"the tools {json.dumps([tool.schema for tool in episode.added_tools])}"
    return [tools, *(message["content"] for message in episode.messages), f"a reward of {episode.reward}"]
