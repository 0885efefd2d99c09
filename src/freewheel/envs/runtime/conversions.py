"""Turns what a user's methods return into plain data, or into a fault that says what is wrong with it."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import to_jsonable_python

from freewheel.chat.formats.hermes import format_call
from freewheel.chat.messages import as_messages
from freewheel.envs.runtime.faults import EnvFault
from freewheel.envs.runtime.protocol import RewardParts
from freewheel.jsonable import as_json
from freewheel.records import FINAL_PART, Message

_ENCODER = json.JSONEncoder(ensure_ascii=False, default=lambda part: to_jsonable_python(part, fallback=str))


def to_messages(hook: str, value: Any) -> list[Message]:
    try:
        return list(as_json(as_messages(value)))
    except ValueError as error:
        raise EnvFault(f"{hook} returned something wrong: {error}") from None


def to_result_text(result: Any, limit: int) -> str:
    text = result if isinstance(result, str) else _ENCODER.encode(result)
    if len(text) > limit:  # both ends are kept, since an error comes last
        head = text[: limit - limit // 2]
        tail = text[len(text) - limit // 2 :]
        text = f"{head}\n[{len(text) - limit} characters cut]\n{tail}"
    # Half of a surrogate pair, as from a file name in an unknown encoding, can't be tokenised.
    return text.encode(errors="replace").decode()


def to_turn_text(turn: Any) -> str:
    """The text of an assistant's turn, from what `demonstrate` yielded."""
    parts = turn if isinstance(turn, list) else [turn]
    try:
        return "\n".join(
            part if isinstance(part, str) else format_call(part["name"], part.get("arguments", {}))
            for part in parts
        )
    except (KeyError, TypeError, AttributeError):
        raise EnvFault(
            f"demonstrate yielded {turn!r:.80}. "
            'Yield text, {"name": ..., "arguments": {...}} or a list of those'
        ) from None


def to_reward_parts(hook: str, score: Any) -> RewardParts:
    parts = score if isinstance(score, Mapping) else {FINAL_PART: score}
    return [(str(name), to_finite(hook, name, value)) for name, value in parts.items()]


def to_finite(hook: str, name: str, value: Any) -> float:
    if not isinstance(value, str | bytes):
        with suppress(TypeError, ValueError, RuntimeError, OverflowError):  # as from an array of several
            number = float(value)
            if math.isfinite(number):
                return number
    raise EnvFault(f"{hook} gave {value!r:.60} for '{name}', which is no finite number")
