"""Conversations to imitate: an environment's scripted episodes, or the rows of a chat file."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from freewheel.chat.messages import as_messages
from freewheel.chat.transcript import is_trained_turn
from freewheel.config.sections.rollout import PlaySettings
from freewheel.datafiles.json_rows import read_json_lines
from freewheel.errors import InputError
from freewheel.records import AddedTool, Episode, Message, Task
from freewheel.rollout.scripted import demonstration, play_script
from freewheel.rollout.task_source import TaskSource

CONCURRENCY = 32


@dataclass(frozen=True)
class Conversation:
    """One example for a warm start, with all that is needed to render it as its episode was."""

    messages: list[Message]
    schemas: list[dict[str, Any]]
    keep_tool_results: int | None = None
    added_tools: Sequence[AddedTool] = ()

    @property
    def all_schemas(self) -> list[dict[str, Any]]:
        return [*self.schemas, *(tool.schema for tool in self.added_tools)]


def read_conversations(path: Path) -> list[Conversation]:
    conversations = []
    for line, row in read_json_lines(path):
        schemas = row.get("tools") or []
        try:
            if not isinstance(row.get("messages"), list):
                raise ValueError("the row needs a list named 'messages'")
            messages = as_messages(row["messages"])
            if messages[0]["role"] == "assistant" or not any(map(is_trained_turn, messages)):
                raise ValueError("the row needs a prompt and then an assistant message to learn from")
            if not isinstance(schemas, list) or not all(isinstance(schema, dict) for schema in schemas):
                raise ValueError("'tools' must be a list of schemas")
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}.") from None
        conversations.append(Conversation(messages, schemas))
    if not conversations:
        raise InputError(f'{path} holds no conversation. Write {{"messages": [...]}} on each line.')
    return conversations


async def demonstrate_all(task_source: TaskSource[PlaySettings], count: int | None) -> list[Conversation]:
    """One demonstration of each of the first `count` tasks, going round again if there are fewer."""
    concurrency = asyncio.Semaphore(CONCURRENCY)
    schemas = task_source.schemas

    async def demonstrate(task: Task) -> Conversation:
        episode = Episode(task)
        async with concurrency:
            await play_script(task_source, episode, demonstration, scored=False)
        if episode.error:
            raise InputError(
                f"warm_start.source: the demonstration of task {task.id} failed: {episode.error}"
            )
        last = max(index for index, message in enumerate(episode.messages) if is_trained_turn(message))
        added = episode.added_tools if task_source.settings.tool_schemas else []
        return Conversation(
            episode.messages[: last + 1], schemas, task_source.settings.keep_tool_results, added
        )

    tasks = itertools.islice(itertools.cycle(task_source.tasks), count or len(task_source.tasks))
    running = [asyncio.create_task(demonstrate(task)) for task in tasks]
    try:
        return await asyncio.gather(*running)
    finally:
        for future in running:
            future.cancel()
        await asyncio.gather(*running, return_exceptions=True)
