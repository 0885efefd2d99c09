"""Tool calls made from the schemas alone: plausible ones, and the odd ones that a model will also make."""

import random
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from freewheel.chat.formats.hermes import format_call
from freewheel.config.sections.rollout import PlaySettings
from freewheel.records import Task
from freewheel.rollout.scripted import Script, ScriptContext
from freewheel.rollout.task_source import TaskSource

CALLS = 6
ANSWER = "I don't know."
MAX_DEPTH = 4
ODD_TEXTS = ("", " ", "unknown", "0", "-1", "Zürich 東京", 'it\'s "quoted"', "two\nlines", "x" * 300)
ODD_NUMBERS = (0, 1, 2, 3, 7, -1, 1000)


def generated_script(task_source: TaskSource[PlaySettings], task: Task, seed: int) -> Script:
    """One call a turn, to the tools that the episode has by then, and then an answer.

    The seed picks the first call's tool, so consecutive seeds cover every tool.
    """
    task_values = [value for value in task.values() if isinstance(value, str | int | float)]
    count = min(CALLS, max(1, task_source.settings.max_turns - 1))

    def turns(context: ScriptContext) -> Iterator[str]:
        rng = random.Random(seed)
        draws = [rng.random() for _ in range(count - 1)]
        if not context.schemas:
            yield ANSWER  # `respond` may then add tools
        for draw in [None, *draws]:
            tools = [schema["function"] for schema in context.schemas]
            if not tools:
                return
            index = seed % len(tools) if draw is None else int(draw * len(tools))
            tool = tools[index]
            parameters = {"type": "object"} | (tool.get("parameters") or {})
            yield format_call(tool["name"], _random_value(parameters, parameters, task_values, rng))
        yield ANSWER

    def script(context: ScriptContext) -> Callable[[Any], Awaitable[str | None]]:
        remaining = turns(context)

        async def next_turn(result: Any) -> str | None:
            return next(remaining, None)

        return next_turn

    return script


def _random_value(
    schema: Any, root: dict[str, Any], task_values: Sequence[Any], rng: random.Random, depth: int = 0
) -> Any:
    def inner(part: Any) -> Any:
        return _random_value(part, root, task_values, rng, depth + 1)

    if not isinstance(schema, dict) or depth > 2 * MAX_DEPTH:
        return None
    if "$ref" in schema:
        target: Any = root
        for key in schema["$ref"].split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        return inner(target)
    if "const" in schema or "enum" in schema:
        return rng.choice(schema.get("enum") or [schema.get("const")])
    branches = schema.get("anyOf") or schema.get("oneOf")
    if branches:
        return inner(rng.choice(branches))
    kind = schema.get("type")
    match rng.choice(kind) if isinstance(kind, list) else kind:
        case "object":
            required = schema.get("required", ())
            parts = schema.get("properties", {}).items()
            return {name: inner(part) for name, part in parts if name in required or rng.random() < 0.5}
        case "array":
            count = schema.get("minItems", rng.randrange(3) if depth < MAX_DEPTH else 0)
            return [inner(part) for part in schema.get("prefixItems") or [schema.get("items", {})] * count]
        case "integer" | "number":
            task_numbers = [value for value in task_values if type(value) is int]
            number = rng.choice(task_numbers if task_numbers and rng.random() < 0.5 else ODD_NUMBERS)
            return min(max(number, schema.get("minimum", number)), schema.get("maximum", number))
        case "boolean":
            return rng.random() < 0.5
        case "null":
            return None
    return str(rng.choice(task_values if task_values and rng.random() < 0.5 else ODD_TEXTS))
