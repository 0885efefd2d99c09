"""The base of the formats that write a call as Python does."""

import re
from typing import Any

from freewheel.chat.formats.parsing import expect, json_or_python_value, unique_keys
from freewheel.chat.formats.protocol import Call, CallFormat, Schemas
from freewheel.chat.formats.python_literals import literal_end

_NAME = re.compile(r"\s*,?\s*([\w.-]+)\(")
_KEY = re.compile(r"\s*([^\s=(),'\"]+)\s*=\s*")
_COMMA = re.compile(r"\s*,")


class PythonicFormat(CallFormat):
    """One or more of `name(key=value)` between two tags."""

    left_bracket = ""
    right_bracket = ""

    def read(self, text: str, start: int, schemas: Schemas) -> tuple[list[Call], int]:
        end = expect(text, start, self.left_bracket)
        name = _NAME.match(text, end)
        if not name:
            raise ValueError("it has no name")
        calls = []
        while name:
            arguments, end = _read_arguments(text, name.end())
            calls.append((name[1], arguments))
            name = _NAME.match(text, end)
        end = expect(text, end, self.right_bracket)
        return calls, expect(text, end, self.closing)


def _read_arguments(text: str, start: int) -> tuple[dict[str, Any], int]:
    arguments = []
    end = start
    key = _KEY.match(text, end)
    while key:
        end = literal_end(text, key.end())
        arguments.append((key[1], json_or_python_value(text[key.end() : end])))
        comma = _COMMA.match(text, end)
        if comma:
            end = comma.end()
        key = _KEY.match(text, end)
    return unique_keys(arguments), expect(text, end, ")")
