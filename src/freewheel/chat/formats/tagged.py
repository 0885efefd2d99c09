"""The base of the formats that put each argument between tags of its own."""

import re
from typing import Any

from freewheel.chat.formats.hermes import CALL_CLOSE, CALL_OPEN
from freewheel.chat.formats.parsing import expect, function_of, json_or_python_value, unique_keys
from freewheel.chat.formats.protocol import Call, CallFormat, Schemas

VALUE = rf"((?:(?!{CALL_CLOSE}\s*{CALL_OPEN}).)*?)"
"""The pattern of a value. It never runs on into the next call, as it would where a closing tag is missing."""
MAX_SCHEMA_DEPTH = 4
_JSON_TYPES = {str: "string", type(None): "null", list: "array", dict: "object"}


class TaggedFormat(CallFormat):
    """Each value is bare text between tags, so only the schema can tell 5 from "5"."""

    opening = CALL_OPEN
    closing = CALL_CLOSE
    name_pattern: re.Pattern[str]
    argument_pattern: re.Pattern[str]
    """Matches one argument. The pattern's groups are the key and the value."""
    final_tags: tuple[str, ...]

    def read(self, text: str, start: int, schemas: Schemas) -> tuple[list[Call], int]:
        name = self.name_pattern.match(text, start)
        if not name:
            raise ValueError("it has no name")
        parameters = _parameters_of(name[1], schemas)
        properties = parameters.get("properties") or {}
        arguments = []
        end = name.end()
        argument = self.argument_pattern.match(text, end)
        while argument:
            key = argument[1].strip()
            types = _allowed_types(properties.get(key), parameters)
            arguments.append((key, _convert(argument[2], types)))
            end = argument.end()
            argument = self.argument_pattern.match(text, end)
        for tag in self.final_tags:
            end = expect(text, end, tag)
        return [(name[1], unique_keys(arguments))], end


def _parameters_of(tool: str, schemas: Schemas) -> dict[str, Any]:
    for schema in schemas:
        function = function_of(schema)
        if function.get("name") == tool:
            return function.get("parameters") or {}
    return {}


def _allowed_types(schema: Any, root: Any, depth: int = 0) -> set[str]:
    """Empty if the schema doesn't say. `root` is what its references point into."""
    if not isinstance(schema, dict) or depth > MAX_SCHEMA_DEPTH:
        return set()
    if "$ref" in schema:
        target = root
        for key in str(schema["$ref"]).split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        return _allowed_types(target, root, depth + 1)
    types = {str(name) for name in _listed(schema, "type")}
    for value in _listed(schema, "enum", "const"):
        types.add(_JSON_TYPES.get(type(value), ""))
    for alternative in _listed(schema, "anyOf", "oneOf", "allOf"):
        types |= _allowed_types(alternative, root, depth + 1)
    return types


def _listed(schema: dict[str, Any], *keys: str) -> list[Any]:
    """All that is under these keys, each of which may hold one item or a list."""
    items = []
    for key in keys:
        value = schema.get(key, [])
        items += value if isinstance(value, list) else [value]
    return items


def _convert(text: str, types: set[str]) -> Any:
    if "string" in types and not types & {"array", "object"}:
        return None if "null" in types and text in ("null", "None") else text
    try:
        value = json_or_python_value(text)
    except ValueError:
        return text  # the tool's own check then tells the model what it wanted
    if "string" in types:
        return value if _JSON_TYPES.get(type(value)) in types - {"string"} else text
    # Python reads `1,000` as a tuple.
    lacks_brackets = isinstance(value, list) and not text.lstrip().startswith(("[", "("))
    return text if lacks_brackets else value
