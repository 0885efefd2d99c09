"""Reads a turn in the hermes format: optional reasoning, text, and JSON calls in `<tool_call>` tags."""

import json
import re
from dataclasses import dataclass
from typing import Any

from freewheel.chat.messages import call_arguments
from freewheel.datafiles.json_rows import MAX_NESTING, check_nesting
from freewheel.records import Message, ToolCall

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_SHAPE = '{"name": ..., "arguments": {...}}'
_SPACE = re.compile(r"\s*")
# Not strict: models often write a real line break inside a string of code.
_DECODER = json.JSONDecoder(strict=False)
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)


@dataclass
class Reply:
    """What the model said in one turn."""

    text: str
    reasoning: str
    calls: list[ToolCall]
    """A call that could not be parsed is not `valid`, and its `result` says why."""
    unparsed: list[str]
    """The markup of those calls."""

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
                "function": {"name": call.name, "arguments": _ENCODER.encode(call.arguments)},
            }
            for number, call in enumerate(self.calls, start=first_call)
            if call.valid
        ]
        if calls:
            message["tool_calls"] = calls
        return message


def call_id(number: int) -> str:
    return f"call_{number}"


def format_call(name: str, arguments: Any) -> str:
    return (
        f"{CALL_OPEN}\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n{CALL_CLOSE}"
    )


def format_turn(message: Message) -> str:
    """An assistant message's text and calls, as the model would write them."""
    calls = [
        format_call(call["function"]["name"], call_arguments(call)) for call in message.get("tool_calls", ())
    ]
    return "\n".join(filter(None, [message["content"], *calls]))


def parse_reply(text: str, *, opens_in_reasoning: bool = False) -> Reply:
    """Split a turn into its parts. Calls inside the reasoning are only thoughts, and are not returned."""
    reasoning = ""
    if opens_in_reasoning or text.lstrip().startswith(THINK_OPEN):
        reasoning, _, text = text.lstrip().removeprefix(THINK_OPEN).partition(THINK_CLOSE)
    reply = Reply("", reasoning.strip(), [], [])
    prose, position = [], 0
    while (start := text.find(CALL_OPEN, position)) >= 0:
        prose.append(text[position:start])
        call, position = _parse_call(text, start + len(CALL_OPEN))
        reply.calls.append(call)
        if not call.valid:
            reply.unparsed.append(text[start:position])
    reply.text = "".join([*prose, text[position:]]).strip()
    return reply


def _parse_call(text: str, start: int) -> tuple[ToolCall, int]:
    """The call whose body starts at `start`, and the position after it."""
    try:
        # JSON decides where the body ends, so a closing tag inside a string is only text.
        body, end = _DECODER.raw_decode(text, _skip_space(text, start))
        end = _skip_space(text, end)
        if not text.startswith(CALL_CLOSE, end):
            raise ValueError(f"{CALL_CLOSE} must follow it")
        call = _read_body(body)
        if text.count("{", start, end) + text.count("[", start, end) > MAX_NESTING:
            check_nesting(call.arguments)
        return call, end + len(CALL_CLOSE)
    except (ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else str(error)
    result = f"Error: the tool call is not valid ({reason}). Write {CALL_SHAPE}."
    close, reopen = text.find(CALL_CLOSE, start), text.find(CALL_OPEN, start)
    end = min(close + len(CALL_CLOSE) if close >= 0 else len(text), reopen if reopen >= 0 else len(text))
    return ToolCall("", {}, result, valid=False, error=True), end


def _read_body(body: Any) -> ToolCall:
    if not isinstance(body, dict) or not isinstance(body.get("name"), str):
        raise ValueError("it has no name")
    arguments = body.get("arguments", {})
    if isinstance(arguments, str):
        arguments = _DECODER.decode(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not an object")
    try:
        _ENCODER.encode([body["name"], arguments]).encode()
    except ValueError:
        raise ValueError("it holds a number that is not finite, or half of a surrogate pair") from None
    return ToolCall(body["name"], arguments)


def _skip_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position
