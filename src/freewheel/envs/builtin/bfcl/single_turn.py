"""Checks one turn's calls with BFCL's checker, and writes out BFCL's own answer."""

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

from freewheel.envs.builtin.bfcl.data import ANY_CALL, NO_CALL
from freewheel.envs.builtin.bfcl.package import load_module
from freewheel.records import Task, ToolCall

MODEL = "policy"
OPTIONAL = ""
"""Among the values that BFCL accepts for an argument, this one says that it may be left out."""


def find_mistake(task: Task, calls: Sequence[ToolCall]) -> str | None:
    """Why the calls are wrong. One that can't be parsed has no name, and counts as a wrong call."""
    category = task["category"]
    if category in NO_CALL:
        return "It made a call, and no tool fits the request." if calls else None
    if not any(call.name for call in calls):
        return "It made no call."
    if category in ANY_CALL:
        return None
    checker = _checker()
    made = [{call.name: call.arguments} for call in calls]
    try:
        result = checker.ast_checker(
            task["function"], made, task["ground_truth"], checker.Language.PYTHON, category, MODEL
        )
    except (AttributeError, OverflowError, TypeError) as error:
        # It assumes, for one, that what should be a list of objects holds only objects.
        return f"BFCL's checker can't read the arguments: {error}"
    return None if result["valid"] else " ".join(map(_reason, result["error"]))


def _reason(error: str | dict[str, Any]) -> str:
    if isinstance(error, str):
        return error
    return " ".join(reason for attempt in error.values() for reason in attempt["sub_error"])


@cache
def _checker() -> Any:
    # BFCL's table of models imports every vendor's client, and the checker reads one flag from it.
    models = SimpleNamespace(MODEL_CONFIG_MAPPING={MODEL: SimpleNamespace(underscore_to_dot=False)})
    return load_module(
        "bfcl_eval.eval_checker.ast_eval.ast_checker", {"bfcl_eval.constants.model_config": models}
    )


def own_answer(task: Task) -> list[dict[str, Any]]:
    """The calls of BFCL's answer. Where it takes any call, one to the first tool."""
    if task["category"] in ANY_CALL:
        return [{"name": task["function"][0]["name"], "arguments": {}}]
    required = {function["name"]: function["parameters"]["required"] for function in task["function"]}
    return [
        {"name": name, "arguments": _first_choices(accepted, required.get(name, ()))}
        for call in task.get("ground_truth", ())
        for name, accepted in call.items()
    ]


def _first_choices(accepted: dict[str, Any], required: Sequence[str] = ()) -> dict[str, Any]:
    """BFCL lists the values that it accepts, for each argument and for each key of an object."""
    chosen = {}
    for name, values in accepted.items():
        if OPTIONAL in values and name not in required:
            continue
        if not values:
            continue
        value = next((choice for choice in values if choice != OPTIONAL), OPTIONAL)
        if isinstance(value, list):
            chosen[name] = [_object_or_value(item) for item in value]
        else:
            chosen[name] = _object_or_value(value)
    return chosen


def _object_or_value(value: Any) -> Any:
    lists_choices = isinstance(value, dict) and all(isinstance(choices, list) for choices in value.values())
    return _first_choices(value) if lists_choices else value
