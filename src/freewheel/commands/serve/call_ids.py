"""The ids of tool calls. Clients need them unique, and a template that prints them needs those of training.

So a client gets training's id with a random suffix, and the suffix is removed from what it sends back.
"""

import os
import re
from collections.abc import Sequence

from freewheel.records import Message

_ID = re.compile(r"(call_(\d{1,9}))(_[0-9a-f]{16})?")


def new_suffix() -> str:
    return f"_{os.urandom(8).hex()}"


def suffix_of(message: Message) -> str:
    """That of its calls, if a server like this one gave them their ids. Otherwise it is empty."""
    found = (_ID.fullmatch(str(call.get("id"))) for call in message.get("tool_calls", ()))
    return next((match[3] for match in found if match and match[3]), "")


def without_suffixes(message: Message) -> Message:
    if message.get("tool_calls"):
        calls = [
            call | {"id": _plain(call["id"])} if "id" in call else call for call in message["tool_calls"]
        ]
        message = message | {"tool_calls": calls}
    if "tool_call_id" in message:
        message = message | {"tool_call_id": _plain(message["tool_call_id"])}
    return message


def next_call_number(messages: Sequence[Message]) -> int:
    """A call that could not be parsed had a number too, which only its result shows."""
    ids = [call.get("id") for message in messages for call in message.get("tool_calls", ())]
    call_count = len(ids)
    ids += [message["tool_call_id"] for message in messages if "tool_call_id" in message]
    found = (_ID.fullmatch(str(id)) for id in ids)
    return max([call_count, *(int(match[2]) + 1 for match in found if match)])


def _plain(id: object) -> object:
    match = _ID.fullmatch(str(id))
    return match[1] if match else id
