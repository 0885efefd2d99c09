"""Qwen2.5, Qwen3 and Granite 4. It is also the built-in format and that of scripts, so it can be written."""

import json
from typing import Any

from freewheel.chat.formats.parsing import call_from_json, expect, read_json
from freewheel.chat.formats.protocol import Call, CallFormat, Schemas
from freewheel.chat.messages import call_arguments
from freewheel.records import Message

CALL_OPEN = "<tool_call>"
CALL_CLOSE = "</tool_call>"


class Hermes(CallFormat):
    """A JSON object between two tags."""

    example = '{"name": ..., "arguments": {...}}'
    vllm_parser = "hermes"
    opening = CALL_OPEN
    closing = CALL_CLOSE

    def read(self, text: str, start: int, schemas: Schemas) -> tuple[list[Call], int]:
        # JSON decides where the body ends, so a closing tag inside a string is only text.
        body, end = read_json(text, start)
        # Servers read no other key for the arguments, so the model must not learn one.
        call = call_from_json(body, ("arguments",))
        return [call], expect(text, end, CALL_CLOSE)


FORMAT = Hermes()


def format_call(name: str, arguments: Any) -> str:
    body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"{CALL_OPEN}\n{body}\n{CALL_CLOSE}"


def format_turn(message: Message) -> str:
    """An assistant message's text and calls, as the model would write them."""
    parts = [message["content"]] if message["content"] else []
    for call in message.get("tool_calls", ()):
        parts.append(format_call(call["function"]["name"], call_arguments(call)))
    return "\n".join(parts)
