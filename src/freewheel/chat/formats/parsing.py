"""The steps of parsing that several formats share. Each raises ValueError with a reason for the model."""

import json
import re
from typing import Any

from freewheel.chat.formats.protocol import Call
from freewheel.chat.formats.python_literals import read_literal

_SPACE = re.compile(r"\s*")


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Two values for one key are two calls run together, and neither may be dropped."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key not in result:
            result[key] = value
        elif result[key] is not value and result[key] != value:
            raise ValueError(f"it gives {key!r:.40} twice")
    return result


# Not strict: models often write a real line break inside a string of code.
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=unique_keys)


def read_json(text: str, position: int) -> tuple[Any, int]:
    """The next JSON value, and the position after it."""
    return _DECODER.raw_decode(text, skip_space(text, position))


def expect(text: str, position: int, tag: str) -> int:
    """The position after `tag`, which must come next."""
    start = skip_space(text, position)
    if not text.startswith(tag, start):
        raise ValueError(f"{tag} must follow it")
    return start + len(tag)


def call_from_json(body: Any, argument_keys: tuple[str, ...]) -> Call:
    """The arguments are under one of the keys. Any other key may hold some too, so none is ignored."""
    if not isinstance(body, dict) or not isinstance(body.get("name"), str):
        raise ValueError("it has no name")
    argument_key = next((key for key in argument_keys if key in body), argument_keys[0])
    for key in body:
        if key not in ("name", "type", "id", argument_key):
            raise ValueError(f"it has the key {key!r:.40}")
    return body["name"], as_arguments(body.get(argument_key, {}))


def as_arguments(value: Any) -> dict[str, Any]:
    """From an object, or from the JSON text of one."""
    arguments = _DECODER.decode(value) if isinstance(value, str) else value
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not an object")
    return arguments


def json_or_python_value(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except ValueError:
        return read_literal(text)


def function_of(schema: dict[str, Any]) -> dict[str, Any]:
    """A tool's schema comes with or without OpenAI's wrapper."""
    function: dict[str, Any] = schema.get("function", schema)
    return function


def skip_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position
