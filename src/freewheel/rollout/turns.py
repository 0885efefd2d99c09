"""The environment's side of a conversation, the same for a model and for a script."""

from dataclasses import dataclass
from typing import Any

from freewheel.chat.hermes import Reply, call_id
from freewheel.chat.messages import as_messages
from freewheel.envs.session import EnvFault, Session
from freewheel.records import Ending, Message, Task, ToolCall


@dataclass
class Reaction:
    messages: list[Message]
    ending: Ending | None


async def opening(session: Session, task: Task) -> list[Message]:
    return _messages_from("reset", await session.reset(task))


async def react(session: Session, reply: Reply, calls_so_far: list[ToolCall]) -> Reaction:
    """Run a turn's calls in order and add them to `calls_so_far`, or ask `respond` if it has none."""
    if not reply.calls:
        response = await session.respond(reply.text)
        messages = [] if response is None else _messages_from("respond", response)
        return Reaction(messages, "finished" if session.finished else None if messages else "answered")
    results: list[Message] = []
    for call in reply.calls:
        results.append({"role": "tool", "tool_call_id": call_id(len(calls_so_far))})
        calls_so_far.append(call)
        if call.valid:
            await session.call(call)
        results[-1]["content"] = call.result
        if session.finished:
            return Reaction(results, "finished")
    gave_up = session.ends_without_valid_call and not any(call.valid for call in reply.calls)
    return Reaction(results, "answered" if gave_up else None)


def _messages_from(hook: str, value: Any) -> list[Message]:
    try:
        return as_messages(value)
    except ValueError as error:
        raise EnvFault(f"{hook} returned something wrong: {error}") from None
