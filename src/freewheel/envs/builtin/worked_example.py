"""A worked example for a prompt, which small models follow far better than they follow a schema."""

import json
from collections.abc import Sequence
from typing import Any

from freewheel.records import Message


def worked_example(
    question: str, calls: Sequence[tuple[str, dict[str, Any], str]], answer: str
) -> list[Message]:
    """Each call is a tool's name, its arguments and its result."""
    messages: list[Message] = [{"role": "user", "content": question}]
    for number, (name, arguments, result) in enumerate(calls):
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"id": f"example_{number}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return [*messages, {"role": "assistant", "content": answer}]
