"""Reads a sampled turn: optional reasoning, text, and tool calls in one of the model families' formats."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeAlias

from freewheel.chat.formats import FORMATS
from freewheel.chat.formats.protocol import CallFormat
from freewheel.chat.formats.protocol import Schemas as Schemas
from freewheel.chat.formats.reasoning import THINK, ReasoningFormat
from freewheel.datafiles.json_rows import MAX_NESTING, check_nesting
from freewheel.records import Message, ToolCall

Calls: TypeAlias = Sequence[dict[str, Any]]
"""The `tool_calls` of a message."""
_encode: Callable[[Any], str] = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


class Thinking(Enum):
    """What a turn's reasoning block holds. A template may keep one kind in the history and drop another."""

    NO_BLOCK = auto()
    EMPTY = auto()
    TEXT = auto()


@dataclass
class Reply:
    """What the model said in one turn."""

    text: str
    reasoning: str
    calls: list[ToolCall]
    """A call that could not be parsed is not `valid`, and its `result` says why."""
    unparsed: list[str]
    """The markup of those calls."""
    thinking: Thinking = Thinking.NO_BLOCK

    def as_message(self, first_call: int) -> Message:
        """The turn as a chat message whose calls are numbered from `first_call`."""
        content = "\n".join(filter(None, [self.text, *self.unparsed]))
        message: Message = {"role": "assistant", "content": content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        calls = [
            {
                "id": call_id(number),
                "type": "function",
                "function": {"name": call.name, "arguments": _encode(call.arguments)},
            }
            for number, call in enumerate(self.calls, start=first_call)
            if call.valid
        ]
        if calls:
            message["tool_calls"] = calls
        return message


def call_id(number: int) -> str:
    return f"call_{number}"


def parse_reply(
    text: str,
    call_format: CallFormat | None = FORMATS["hermes"],
    schemas: Schemas = (),
    *,
    reasoning_format: ReasoningFormat | None = None,
    opens_in_reasoning: bool = False,
) -> Reply:
    """Split a turn into its parts. Calls inside the reasoning are not returned.

    With no `call_format`, what looks like a call is text. The `reasoning_format` is that of the call
    format's family, unless one is given.
    """
    reply = Reply("", "", [], [])
    reasoning_format = reasoning_format or (call_format.reasoning if call_format else THINK)
    reasoning, text = reasoning_format.split(text, opens_in_reasoning)
    if reasoning is not None:
        reply.reasoning = reasoning
        reply.thinking = Thinking.TEXT if reasoning else Thinking.EMPTY
    prose = []
    position = 0
    while call_format:
        found = call_format.find(text, position, schemas)
        if found is None:
            break
        start, body_start = found
        prose.append(text[position:start])
        try:
            calls, position = read_calls(call_format, text, body_start, schemas)
            reply.calls += calls
        except (ValueError, RecursionError) as error:
            position = call_format.skip(text, body_start)
            reply.calls.append(_invalid_call(call_format, error))
            reply.unparsed.append(text[start:position])
    prose.append(text[position:])
    reply.text = "".join(prose).strip()
    return reply


def read_calls(
    call_format: CallFormat, text: str, start: int, schemas: Schemas
) -> tuple[list[ToolCall], int]:
    calls, end = call_format.read(text, start, schemas)
    brackets = text.count("{", start, end) + text.count("[", start, end)
    if brackets > MAX_NESTING:  # with fewer, nothing can be too deep
        for _, arguments in calls:
            check_nesting(arguments)
    return [storable_call(ToolCall(name, arguments)) for name, arguments in calls], end


def _invalid_call(call_format: CallFormat, error: Exception) -> ToolCall:
    reason = error.msg if isinstance(error, json.JSONDecodeError) else str(error)
    result = f"Error: the tool call is not valid ({reason}). Write {call_format.example}."
    return ToolCall("", {}, result, valid=False, error=True)


def storable_call(call: ToolCall) -> ToolCall:
    try:
        _encode([call.name, call.arguments]).encode()
    except ValueError:
        raise ValueError("it holds a number that is not finite, or half of a surrogate pair") from None
    return call
