"""Finds where an evaluation is not the task that is trained on, or is the very same tasks."""

import asyncio
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from freewheel.commands.check.findings import Finding
from freewheel.config.sections.rollout import EvalSettings, PlaySettings
from freewheel.datafiles.rows import READERS
from freewheel.envs.runtime.faults import EnvFault
from freewheel.records import Message, Task
from freewheel.rollout.task_source import TaskSource, first_messages

PROMPT_TASKS = 6
LABELS = ("id", "idx", "index", "split")
GRAVE_OVERLAP = 0.1
LIMITS = (
    "max_turns",
    "max_turn_tokens",
    "max_episode_tokens",
    "keep_tool_results",
    "tool_timeout",
    "tool_max_output",
)


async def find_differences(
    evaluation: TaskSource[EvalSettings],
    sources: Sequence[TaskSource[PlaySettings]],
    inherited: dict[str, Any],
) -> list[Finding]:
    """`inherited` holds the limits that an evaluation with no `source` takes unless it sets its own."""
    own = evaluation.settings
    named = [each for each in sources if each.settings.name == own.source]
    alike = [each for each in sources if each.host.env is evaluation.host.env]
    if not (candidates := named or alike or (sources if len(sources) == 1 else [])):
        return []
    found = [await _differences(evaluation, source, inherited) for source in candidates]
    return min(found, key=len)


async def _differences(
    evaluation: TaskSource[EvalSettings], source: TaskSource[PlaySettings], inherited: dict[str, Any]
) -> list[Finding]:
    own = evaluation.settings
    theirs, findings = source.settings, []

    def note(what: str, *, declared: bool) -> None:
        mend = (
            "The recipe asks for that."
            if declared
            else ("Nothing in the recipe asks for that. Make them alike, or declare it.")
        )
        findings.append(Finding("eval_differs", own.key, f"unlike {theirs.key}, {what}", mend, not declared))

    other_world = (own.env, own.agent, own.mcp) != (theirs.env, theirs.agent, theirs.mcp) or (
        own.options != theirs.options and bool(own.source or own.options)
    )
    if own.options != theirs.options and own.env == theirs.env:
        note(f"its options are {own.options}, not {theirs.options}", declared=other_world)
    if (tools := list(evaluation.host.tools)) != (trained := list(source.host.tools)):
        note(f"its tools are {tools}, not {trained}", declared=other_world)
    elif changed := [
        name for name in tools if evaluation.host.tools[name].schema != source.host.tools[name].schema
    ]:
        note(f"the schemas of {changed} differ", declared=other_world)
    for key in (*LIMITS, "tool_schemas"):
        if (value := getattr(own, key)) != getattr(theirs, key):
            declared = own.source is not None or value != inherited.get(key, True)
            note(f"its {key} is {value}, not {getattr(theirs, key)}", declared=declared)
    ours, trained_on = await asyncio.gather(_fixed_prompt(evaluation), _fixed_prompt(source))
    if ours is not None and trained_on is not None and ours != trained_on:
        note(f"its prompt opens with {_brief(ours)}, not {_brief(trained_on)}", declared=other_world)
    return findings


def find_overlap(evaluation: TaskSource[EvalSettings], source: TaskSource[PlaySettings]) -> list[Finding]:
    """By content: two files may number their rows alike, and one task may have two ids."""
    if evaluation.host.env is not source.host.env:
        return []
    # Unless the labels are what tells tasks apart, as a seed's does.
    ignored: Sequence[str] = LABELS
    if len({_content(task, LABELS) for task in evaluation.tasks}) <= len(evaluation.tasks) // 2:
        ignored = ()
    held_out = {_content(task, ignored) for task in evaluation.tasks}
    # Serialising a million tasks takes seconds, so one short field sifts them first.
    fields = [
        key
        for key, value in evaluation.tasks[0].items()
        if key not in ignored and isinstance(value, str | int)
    ]
    seen = {key: {repr(task.get(key)) for task in evaluation.tasks} for key in fields}
    sieve = max(seen, key=lambda key: len(seen[key]), default=None)
    suspects = (task for task in source.tasks if sieve is None or repr(task.get(sieve)) in seen[sieve])
    if not (both := held_out.intersection(_content(task, ignored) for task in suspects)):
        return []
    own, theirs = evaluation.settings, source.settings
    same_file = (
        own.tasks is not None and own.tasks == theirs.tasks and Path(own.tasks).suffix.lower() in READERS
    )
    declared = same_file or (own.tasks, own.split) == (theirs.tasks, theirs.split)
    what = f"{len(both)} of its {len(held_out)} tasks are also in {theirs.key}, such as {min(both):.100}"
    mend = "Take them out of one, or the score measures memory."
    return [
        Finding("overlap", own.key, what, mend, not declared and len(both) >= GRAVE_OVERLAP * len(held_out))
    ]


async def _fixed_prompt(task_source: TaskSource[PlaySettings]) -> list[Message] | None:
    """The messages before the last, if they are the same for every task tried."""
    # From end to end, since a file is often sorted by what the prompt holds.
    places = {(len(task_source.tasks) - 1) * step // (PROMPT_TASKS - 1) for step in range(PROMPT_TASKS)}
    try:
        first, *rest = [
            each[:-1]
            for each in await asyncio.gather(
                *(first_messages(task_source, task_source.tasks[n]) for n in places)
            )
        ]
    except EnvFault:
        return None
    return first if rest and all(each == first for each in rest) else None


def _brief(messages: list[Message]) -> str:
    return f"{' | '.join(message['content'] for message in messages)!r:.120}"


def _content(task: Task, ignored: Sequence[str]) -> str:
    return json.dumps({key: task[key] for key in task if key not in ignored}, sort_keys=True)
