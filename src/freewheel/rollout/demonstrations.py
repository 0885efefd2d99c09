"""Conversations to imitate: an environment's scripted episodes, or the rows of a chat file."""

import asyncio
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from freewheel.chat.hermes import Reply, format_call, parse_reply
from freewheel.chat.messages import as_messages
from freewheel.chat.transcript import is_trained_turn
from freewheel.envs.session import EnvFault, Session
from freewheel.errors import InputError
from freewheel.recipe.rollout import PlaySettings
from freewheel.records import Message, Task, ToolCall
from freewheel.rollout.stage import Stage
from freewheel.rollout.turns import opening, react
from freewheel.textfiles import read_json_lines

CONCURRENCY = 32


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    schemas: list[dict[str, Any]]


def read_conversations(path: Path) -> list[Conversation]:
    conversations = []
    for place, row in read_json_lines(path):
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
            raise InputError(f"{place}: {error}.") from None
        conversations.append(Conversation(messages, schemas))
    if not conversations:
        raise InputError(f'{path} holds no conversation. Write {{"messages": [...]}} on each line.')
    return conversations


async def demonstrate_all(stage: Stage[PlaySettings], count: int | None) -> list[Conversation]:
    """One demonstration of each of the first `count` tasks, going round again if there are fewer."""
    places = asyncio.Semaphore(CONCURRENCY)
    schemas = stage.schemas

    async def one(task: Task) -> Conversation:
        try:
            async with (
                places,
                asyncio.timeout(stage.settings.episode_timeout),
                Session(stage.host) as session,
            ):
                return Conversation(await _demonstrate(session, task, stage.settings.max_turns), schemas)
        except (EnvFault, TimeoutError) as fault:
            reason = str(fault) or "it did not end within episode_timeout"
            raise InputError(
                f"warm_start.source: the demonstration of task {task.id} failed: {reason}"
            ) from None

    tasks = itertools.islice(itertools.cycle(stage.tasks), count or len(stage.tasks))
    running = [asyncio.create_task(one(task)) for task in tasks]
    try:
        return await asyncio.gather(*running)
    finally:
        for each in running:
            each.cancel()
        await asyncio.gather(*running, return_exceptions=True)


async def _demonstrate(session: Session, task: Task, max_turns: int) -> list[Message]:
    # A worked example in the prompt is context, as it is in a real episode.
    messages = [
        message | {"weight": 0} if message["role"] == "assistant" else message
        for message in await opening(session, task)
    ]
    next_turn = session.demonstration(task)
    calls: list[ToolCall] = []
    result = None
    for _ in range(max_turns):
        if (turn := await next_turn(result)) is None:
            break
        reply = _as_reply(turn)
        messages.append(reply.as_message(len(calls)))
        reaction = await react(session, reply, calls)
        if reaction.ending:
            break
        messages += reaction.messages
        results = [message["content"] for message in reaction.messages]
        result = results if len(results) > 1 else results[0]
    if not any(map(is_trained_turn, messages)):
        raise EnvFault("demonstrate yielded no turn")
    return messages


def _as_reply(turn: Any) -> Reply:
    try:
        parts = [
            part if isinstance(part, str) else format_call(part["name"], part.get("arguments", {}))
            for part in (turn if isinstance(turn, list) else [turn])
        ]
    except (KeyError, TypeError, AttributeError):
        raise EnvFault(
            f"demonstrate yielded {turn!r:.80}. "
            'Yield text, {"name": ..., "arguments": {...}} or a list of those'
        ) from None
    return parse_reply("\n".join(parts))
