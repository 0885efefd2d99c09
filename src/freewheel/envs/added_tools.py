"""Turns what `Env.add_tool` was given into a tool of one episode."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from freewheel.envs.env import TOOL_MARK, ToolMark
from freewheel.envs.json_schema import ArgumentSchema
from freewheel.envs.tools import HINT_ERRORS, TOOL_NAME, Tool, describe_function

SHAPE = '{"name": ..., "description": ..., "parameters": {...}}'


@dataclass(frozen=True)
class EpisodeTool:
    """A tool from `add_tool`, whose function stays in the worker while `tool` goes to the controller."""

    tool: Tool
    function: Callable[..., Any]
    check: Callable[[dict[str, Any]], dict[str, Any]]
    """Gives the function's keyword arguments, or raises ValueError with a message for the model."""


def build_tool(function: Any, schema: Any) -> EpisodeTool:
    """Raises ValueError with a message for the environment's author."""
    if not callable(function):
        raise ValueError(f"its first argument is {function!r:.60}, and must be a function")
    mark = getattr(function, TOOL_MARK, None) or ToolMark(getattr(function, "__name__", ""), None, False)
    return _from_hints(function, mark) if schema is None else _from_schema(function, mark, schema)


def _from_hints(function: Callable[..., Any], mark: ToolMark) -> EpisodeTool:
    if not TOOL_NAME.fullmatch(mark.name):
        raise ValueError(f"{function!r:.60} has no name for the model to call. Use `def`, or pass a schema")
    try:
        described = describe_function(mark, mark.name, function, takes_self=False)
    except HINT_ERRORS as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise ValueError(
            f"{mark.name} has no schema: {reason}. Use hints that JSON can hold, or pass a schema"
        ) from None
    return EpisodeTool(Tool(mark, described.schema), function, described.check)


def _from_schema(function: Callable[..., Any], mark: ToolMark, schema: Any) -> EpisodeTool:
    given = schema.get("function", schema) if isinstance(schema, Mapping) else None
    if not isinstance(given, Mapping) or not isinstance(given.get("name"), str):
        raise ValueError(f"the schema {schema!r:.60} names no tool. Write {SHAPE}")
    name = given["name"]
    if not TOOL_NAME.fullmatch(name):
        raise ValueError(f"a tool is named {name!r:.60}. Use letters, digits, '_', '.' and '-'")
    try:
        text = json.dumps({key: given[key] for key in given if key != "type"}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the schema of {name} is not JSON: {error}") from None
    described = json.loads(text)
    described.setdefault("description", "")
    parameters = described.setdefault("parameters", {"type": "object"})
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise ValueError(f'the parameters of {name} must be a JSON schema with "type": "object"')
    parameters.setdefault("properties", {})
    try:
        arguments = _compiled(json.dumps(parameters))
    except ValueError as error:
        raise ValueError(f"the parameters of {name} are no JSON schema: {error}") from None
    tool = Tool(replace(mark, name=name), {"type": "function", "function": described})
    return EpisodeTool(tool, function, partial(_check, arguments))


@lru_cache(4096)
def _compiled(parameters: str) -> ArgumentSchema:
    """Checking a schema takes milliseconds, and a group's episodes all add the same ones."""
    schema = ArgumentSchema(json.loads(parameters))
    schema.check_itself()
    return schema


def _check(schema: ArgumentSchema, arguments: dict[str, Any]) -> dict[str, Any]:
    schema.check(arguments)
    # JSON Schema allows arguments that it doesn't list. A made-up one could set what the model isn't offered.
    unlisted = [name for name in arguments if name not in schema.names]
    if unlisted and not schema.allows_other_names:
        raise ValueError("; ".join(f"{name}: there is no such parameter" for name in unlisted))
    return arguments
