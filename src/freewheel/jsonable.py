"""Turns values from users' code into plain JSON, so that they can be sent and stored."""

import json
import reprlib
from typing import Any


def as_json(value: Any) -> Any:
    """An episode is worth more than the exact form of something odd in it, so this never fails."""
    try:
        return json.loads(json.dumps(value, default=repr, skipkeys=True), parse_constant=lambda _: None)
    except (ValueError, RuntimeError):
        return reprlib.repr(value)
