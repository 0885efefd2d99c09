"""Tool calls made from the schemas alone: plausible ones, and the odd ones that a model will also make."""

import random
from collections.abc import Sequence
from typing import Any

from freewheel.chat.hermes import format_call
from freewheel.recipe.rollout import PlaySettings
from freewheel.records import Task
from freewheel.rollout.stage import Stage

CALLS = 6
MAX_DEPTH = 4
ODD_TEXTS = ("", " ", "unknown", "0", "-1", "Zürich 東京", 'it\'s "quoted"', "two\nlines", "x" * 300)
ODD_NUMBERS = (0, 1, 2, 3, 7, -1, 1000)


def made_up_turns(stage: Stage[PlaySettings], task: Task, seed: int) -> list[str]:
    """A call a turn and then an answer. Seeds take the tools in turn for their first call."""
    chance, tools = random.Random(seed), [tool.schema["function"] for tool in stage.host.tools.values()]
    known = [value for value in task.values() if isinstance(value, str | int | float)]
    count = min(CALLS, max(1, stage.settings.max_turns - 1))
    chosen = [tools[seed % len(tools)], *chance.choices(tools, k=count - 1)] if tools else []
    calls = [
        format_call(
            tool["name"], _value(tool["parameters"], tool["parameters"].get("$defs", {}), known, chance)
        )
        for tool in chosen
    ]
    return [*calls, "I don't know."]


def _value(
    schema: Any, definitions: dict[str, Any], known: Sequence[Any], chance: random.Random, depth: int = 0
) -> Any:
    def inner(part: Any) -> Any:
        return _value(part, definitions, known, chance, depth + 1)

    if not isinstance(schema, dict) or depth > 2 * MAX_DEPTH:
        return None
    if "$ref" in schema:
        return inner(definitions[schema["$ref"].rpartition("/")[2]])
    if "const" in schema or "enum" in schema:
        return chance.choice(schema.get("enum") or [schema["const"]])
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        return inner(chance.choice(branches))
    match schema.get("type"):
        case "object":
            required = schema.get("required", ())
            parts = schema.get("properties", {}).items()
            return {name: inner(part) for name, part in parts if name in required or chance.random() < 0.5}
        case "array":
            count = schema.get("minItems", chance.randrange(3) if depth < MAX_DEPTH else 0)
            return [inner(part) for part in schema.get("prefixItems") or [schema.get("items", {})] * count]
        case "integer" | "number":
            own = [value for value in known if type(value) is int]
            number = chance.choice(own if own and chance.random() < 0.5 else ODD_NUMBERS)
            return min(max(number, schema.get("minimum", number)), schema.get("maximum", number))
        case "boolean":
            return chance.random() < 0.5
        case "null":
            return None
    return str(chance.choice(known if known and chance.random() < 0.5 else ODD_TEXTS))
