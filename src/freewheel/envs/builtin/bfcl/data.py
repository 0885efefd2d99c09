"""BFCL's tasks as rows, and its function descriptions as JSON schemas."""

from functools import cache
from typing import Any

from freewheel.envs.builtin.bfcl.package import load_module, read_rows

SINGLE_TURN = (
    "simple_python",
    "multiple",
    "parallel",
    "parallel_multiple",
    "irrelevance",
    "live_simple",
    "live_multiple",
    "live_parallel",
    "live_parallel_multiple",
    "live_irrelevance",
    "live_relevance",
)
MULTI_TURN = ("multi_turn_base", "multi_turn_miss_func", "multi_turn_miss_param", "multi_turn_long_context")
NO_CALL = ("irrelevance", "live_irrelevance")
ANY_CALL = ("live_relevance",)
JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
"""BFCL's checker takes only text for `any`."""


@cache
def read_category(category: str) -> list[dict[str, Any]]:
    """BFCL's rows, with `category`, and with `ground_truth` where it has one."""
    rows = [row | {"category": category} for row in read_rows(f"BFCL_v4_{category}.json")]
    if category not in (*NO_CALL, *ANY_CALL):
        # By position, as BFCL pairs them: not every answer has its task's id.
        for row, answer in zip(rows, read_rows(f"possible_answer/BFCL_v4_{category}.json"), strict=True):
            row["ground_truth"] = answer["ground_truth"]
    return rows


@cache
def simulator_functions(simulator: str) -> list[dict[str, Any]]:
    files = load_module("bfcl_eval.constants.executable_backend_config").MULTI_TURN_FUNC_DOC_FILE_MAPPING
    return read_rows(f"multi_turn_func_doc/{files[simulator]}")


def tool_schema(function: dict[str, Any]) -> dict[str, Any]:
    parameters = _json_schema(function["parameters"])
    return {"name": function["name"], "description": function["description"], "parameters": parameters}


def _json_schema(schema: dict[str, Any]) -> dict[str, Any]:
    converted = dict(schema)
    if "type" in schema:
        converted["type"] = JSON_TYPES.get(schema["type"], schema["type"])
    if "properties" in schema:
        converted["properties"] = {name: _json_schema(part) for name, part in schema["properties"].items()}
    if "items" in schema:
        converted["items"] = _json_schema(schema["items"])
    return converted
