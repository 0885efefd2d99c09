"""Turns what a user's methods return into plain data, or into a fault that says what is wrong with it."""

import json
import math
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import to_jsonable_python

from freewheel.chat.formats.hermes import format_call
from freewheel.chat.messages import as_content, as_messages, is_text_part
from freewheel.envs.runtime.faults import EnvFault
from freewheel.envs.runtime.protocol import RewardParts
from freewheel.image import Content
from freewheel.jsonable import as_json
from freewheel.records import FINAL_PART, Message
from freewheel.vision.intake import holds_pixels


def _as_text(part: Any) -> str:
    if holds_pixels(part):  # or the model would be shown its repr
        raise ValueError(
            "an image inside a dict or an inner list can't be shown. Return one list of images and texts"
        )
    return str(part)


_ENCODER = json.JSONEncoder(
    ensure_ascii=False, default=lambda part: to_jsonable_python(part, fallback=_as_text)
)


def to_messages(hook: str, value: Any) -> list[Message]:
    try:
        if _has_image(value):
            value = [{"role": "user", "content": _as_parts(value, sys.maxsize)}]
        return list(as_json(as_messages(value)))
    except ValueError as error:
        raise EnvFault(f"{hook} returned something wrong: {error}") from None


def to_result(result: Any, limit: int) -> Content:
    """What a tool returned, as a message's content. Its texts share the `limit` of characters."""
    if not _has_image(result):
        return to_result_text(result, limit)
    parts = _as_parts(result, limit)
    try:
        return as_content(parts)
    except ValueError as error:
        raise ValueError(f"its result {error}") from None


def _has_image(value: Any) -> bool:
    return any(map(holds_pixels, value if isinstance(value, list | tuple) else [value]))


def _as_parts(value: Any, limit: int) -> list[Any]:
    items = value if isinstance(value, list | tuple) else [value]
    text_count = sum(not holds_pixels(item) for item in items)
    parts = []
    for item in items:
        if holds_pixels(item):
            parts.append(item)
        else:
            text = to_result_text(item["text"] if is_text_part(item) else item, limit // text_count)
            parts.append({"type": "text", "text": text})
    return parts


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
