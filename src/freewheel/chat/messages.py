"""Checks chat messages that come from users' code and files."""

import json
from typing import Any

from freewheel.datafiles.json_rows import check_nesting
from freewheel.records import Message

ROLES = ("system", "user", "assistant", "tool")


def as_messages(value: Any, first_number: int = 1) -> list[Message]:
    """Text as a user message, or a list of messages with text content. Raises ValueError otherwise."""
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list | tuple) or not value:
        raise ValueError(f"expected text or a list of chat messages, got {value!r:.80}")
    return [_checked(message, number) for number, message in enumerate(value, first_number)]


def _checked(message: Any, number: int) -> Message:
    if not isinstance(message, dict) or message.get("role") not in ROLES:
        raise ValueError(f"message {number} needs a 'role', one of {', '.join(ROLES)}")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content if part["text"])  # as vLLM joins them
    if not isinstance(content, str):
        raise ValueError(f"message {number} needs text as its 'content'")
    content = content.encode(errors="replace").decode()  # half a surrogate pair can't be tokenised
    checked: Message = {key: value for key, value in message.items() if value is not None}
    checked["content"] = content
    try:
        for call in checked.get("tool_calls", ()):
            name = call["function"]["name"]
            arguments = call_arguments(call)
            if not isinstance(name, str) or not isinstance(arguments, dict):
                raise TypeError
            check_nesting(call)
            check_nesting(arguments)
    except (KeyError, TypeError, ValueError, RecursionError):
        raise ValueError(
            f"message {number} has a bad tool call; write "
            '{"type": "function", "function": {"name": ..., "arguments": "{...}"}}'
        ) from None
    return checked


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def call_arguments(call: dict[str, Any]) -> Any:
    """OpenAI's format holds arguments as JSON text, and many files as an object. Either may be blank."""
    arguments = call["function"].get("arguments")
    if isinstance(arguments, str):
        arguments = json.loads(arguments) if arguments.strip() else None
    return {} if arguments is None else arguments
