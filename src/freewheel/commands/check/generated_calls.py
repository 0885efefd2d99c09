"""Tool calls made from the schemas alone: plausible ones, and the odd ones that a model will also make."""

import random
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from freewheel.chat.hermes import format_call
from freewheel.config.sections.rollout import PlaySettings
from freewheel.records import Task
from freewheel.rollout.scripted import Script, ScriptContext
from freewheel.rollout.task_source import TaskSource

CALLS = 6
ANSWER = "I don't know."
MAX_DEPTH = 4
ODD_TEXTS = ("", " ", "unknown", "0", "-1", "Zürich 東京", 'it\'s "quoted"', "two\nlines", "x" * 300)
ODD_NUMBERS = (0, 1, 2, 3, 7, -1, 1000)


def made_up_script(task_source: TaskSource[PlaySettings], task: Task, seed: int) -> Script:
    """A call a turn, to the tools that the episode has by then, and then an answer.

    Seeds take the tools in turn for their first call.
    """
    known = [value for value in task.values() if isinstance(value, str | int | float)]
    count = min(CALLS, max(1, task_source.settings.max_turns - 1))

    def turns(scene: ScriptContext) -> Iterator[str]:
        chance = random.Random(seed)
        draws = [chance.random() for _ in range(count - 1)]
        if not scene.schemas:
            yield ANSWER  # `respond` may then add tools
        for draw in [None, *draws]:
            tools = [schema["function"] for schema in scene.schemas]
            if not tools:
                return
            tool = tools[seed % len(tools) if draw is None else int(draw * len(tools))]
            parameters = {"type": "object"} | (tool.get("parameters") or {})
            yield format_call(tool["name"], _value(parameters, parameters, known, chance))
        yield ANSWER

    def script(scene: ScriptContext) -> Callable[[Any], Awaitable[str | None]]:
        left = turns(scene)

        async def next_turn(result: Any) -> str | None:
            return next(left, None)

        return next_turn

    return script


def _value(
    schema: Any, root: dict[str, Any], known: Sequence[Any], chance: random.Random, depth: int = 0
) -> Any:
    def inner(part: Any) -> Any:
        return _value(part, root, known, chance, depth + 1)

    if not isinstance(schema, dict) or depth > 2 * MAX_DEPTH:
        return None
    if "$ref" in schema:
        target: Any = root
        for key in schema["$ref"].split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        return inner(target)
    if "const" in schema or "enum" in schema:
        return chance.choice(schema.get("enum") or [schema.get("const")])
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        return inner(chance.choice(branches))
    kind = schema.get("type")
    match chance.choice(kind) if isinstance(kind, list) else kind:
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
