"""Conversations to imitate: an environment's scripted episodes, or the rows of a chat file."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from freewheel.chat.messages import as_messages
from freewheel.chat.reply import Reply
from freewheel.chat.transcript import is_trained_turn
from freewheel.config.sections.rollout import PlaySettings
from freewheel.datafiles.json_rows import read_json_lines
from freewheel.errors import InputError
from freewheel.gateway.request import ChatRequest
from freewheel.records import AddedTool, Episode, Message, Task
from freewheel.rollout.message_tree import match_key
from freewheel.rollout.scripted import demonstration, play_script
from freewheel.rollout.task_source import TaskSource
from freewheel.rollout.turns import as_context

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


class _AgentDemonstration:
    """An agent's scripted turns, each in the context that the agent gave it, and trained on once."""

    def __init__(self, shows_schemas: bool) -> None:
        self.conversations: list[Conversation] = []
        self._shows_schemas = shows_schemas

    def add(self, request: ChatRequest, reply: Reply) -> None:
        schemas = request.tools if self._shows_schemas else []
        messages = [*as_context(request.messages), reply.as_message(0)]
        history = [*map(match_key, request.messages)]
        for earlier in self.conversations:
            size = len(earlier.messages)
            if earlier.schemas == schemas and [*map(match_key, earlier.messages)] == history[:size]:
                # The agent's copy of the turn has the call ids that its results refer to.
                turn = earlier.messages[-1] | request.messages[size - 1]
                earlier.messages[-1:] = [turn, *messages[size:]]
                return
        self.conversations.append(Conversation(messages, schemas))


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

    async def demonstrate(task: Task) -> list[Conversation]:
        episode = Episode(task)
        of_agent = _AgentDemonstration(task_source.settings.tool_schemas)
        async with concurrency:
            await play_script(task_source, episode, demonstration, scored=False, on_agent_turn=of_agent.add)
        if task_source.settings.agent and not (of_agent.conversations or episode.error):
            episode.error = "demonstrate yielded no turn"
        if episode.error:
            raise InputError(
                f"warm_start.source: the demonstration of task {task.id} failed: {episode.error}"
            )
        if task_source.settings.agent:
            return of_agent.conversations
        last = max(index for index, message in enumerate(episode.messages) if is_trained_turn(message))
        added = episode.added_tools if task_source.settings.tool_schemas else []
        return [
            Conversation(episode.messages[: last + 1], schemas, task_source.settings.keep_tool_results, added)
        ]

    tasks = itertools.islice(itertools.cycle(task_source.tasks), count or len(task_source.tasks))
    running = [asyncio.create_task(demonstrate(task)) for task in tasks]
    try:
        return list(itertools.chain.from_iterable(await asyncio.gather(*running)))
    finally:
        for future in running:
            future.cancel()
        await asyncio.gather(*running, return_exceptions=True)
