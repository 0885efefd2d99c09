"""Llama 3.1 and 3.2."""

import re

from freewheel.chat.formats.parsing import call_from_json, function_of, read_json
from freewheel.chat.formats.protocol import Call, CallFormat, Schemas

_ARGUMENT_KEYS = ("parameters", "arguments")
# A quoted key, with its value if that is a quoted word.
_KEY_AND_WORD = re.compile(r"""["'](\w+)["']\s*:\s*(?:["']([\w.-]+)["'])?""")


class Llama(CallFormat):
    """Bare JSON, as the whole of the turn or after a tag. Other JSON is an answer."""

    example = '{"name": ..., "parameters": {...}}'
    vllm_parser = "llama3_json"
    opening = "<|python_tag|>"
    closing = ""

    def find(self, text: str, position: int, schemas: Schemas) -> tuple[int, int] | None:
        if position == 0 and text.lstrip().startswith("{") and _is_meant_as_call(text, schemas):
            return 0, 0
        return super().find(text, position, schemas)

    def undecided_from(self, text: str) -> int:
        return 0 if text.lstrip().startswith("{") else super().undecided_from(text)

    def read(self, text: str, start: int, schemas: Schemas) -> tuple[list[Call], int]:
        body, end = read_json(text, start)
        if text[end:].strip():
            raise ValueError("a turn has one call and nothing after it")
        return [call_from_json(body, _ARGUMENT_KEYS)], len(text)

    def skip(self, text: str, start: int) -> int:
        return len(text)


FORMAT = Llama()


def _is_meant_as_call(text: str, schemas: Schemas) -> bool:
    """Whether the text has the keys of a call, in any order, or names a tool. It need not be valid JSON."""
    try:
        body, _ = read_json(text, 0)
    except (ValueError, RecursionError):
        body = dict(reversed(_KEY_AND_WORD.findall(text)))  # so that a key's first value counts
    names = [body[key] for key in ("name", "function") if key in body]
    has_arguments = any(key in body for key in _ARGUMENT_KEYS)
    if (names and has_arguments) or body.get("type") == "function":
        return True
    return any(function_of(schema).get("name") in names for schema in schemas)
