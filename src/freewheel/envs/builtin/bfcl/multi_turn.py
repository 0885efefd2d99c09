"""BFCL's simulators and its multi-turn checker, with calls passed as data where BFCL passes them as code."""

import ast
import copy
import inspect
import json
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from freewheel.envs.builtin.bfcl.package import load_module
from freewheel.records import Task

CHECKER = "bfcl_eval.eval_checker.multi_turn_eval.multi_turn_checker"
RUNNER = "bfcl_eval.eval_checker.multi_turn_eval.multi_turn_utils"
_PRECISION = threading.Lock()
"""`logarithm` sets mpmath's precision, which is one for the whole process."""


class Call(NamedTuple):
    """A tuple, so that it goes into `info` as JSON and can be scored again."""

    name: str
    arguments: dict[str, Any]


class Simulators:
    """A task's simulators, in their starting state."""

    def __init__(self, task: Task, classes: dict[str, Any]) -> None:
        self.instances = {name: simulator() for name, simulator in classes.items()}
        self._methods: dict[str, Callable[..., Any]] = {}
        for name, instance in self.instances.items():
            if name not in _backends().STATELESS_CLASSES:
                scenario = copy.deepcopy(task["initial_config"].get(name, {}))
                instance._load_scenario(scenario, long_context="long_context" in task["category"])
            methods = inspect.getmembers(instance, inspect.ismethod)
            self._methods |= {key: method for key, method in methods if not key.startswith("_")}

    def run(self, call: Call) -> str:
        """The result as BFCL writes it. An exception is a result too."""
        with _PRECISION if call.name == "logarithm" else nullcontext():
            try:
                return _as_text(self._methods[call.name](**copy.deepcopy(call.arguments)))
            except Exception as error:
                return f"Error during execution: {error}"

    def read_call(self, text: str) -> Call:
        """One of BFCL's own answers, which are Python calls whose arguments are literals."""
        node = ast.parse(text, mode="eval").body
        assert isinstance(node, ast.Call)
        name = ast.unparse(node.func)
        names = inspect.signature(self._methods[name]).parameters
        nodes = dict(zip(names, node.args, strict=False))
        nodes |= {str(keyword.arg): keyword.value for keyword in node.keywords}
        return Call(name, {key: ast.literal_eval(value) for key, value in nodes.items()})


def load_classes(task: Task) -> dict[str, Any]:
    """New copies, since the simulators change data that lives in their modules."""
    modules = _backends().CLASS_FILE_PATH_MAPPING
    return {name: getattr(load_module(modules[name]), name) for name in task["involved_classes"]}


def own_answer(task: Task, simulators: Simulators) -> list[list[Call]]:
    """BFCL's calls for each of the user's requests."""
    return [list(map(simulators.read_call, turn)) for turn in task["ground_truth"]]


def offered_from(task: Task, simulators: Simulators) -> dict[str, int]:
    """For each tool that is held back at first, the index of the request that brings it."""
    requests = {
        name: int(index) for index, names in task.get("missed_function", {}).items() for name in names
    }
    # One task's answer calls a tool before the request that should bring it.
    for index, calls in enumerate(own_answer(task, simulators)):
        for call in calls:
            if call.name in requests:
                requests[call.name] = min(requests[call.name], index)
    return requests


def fit_to_task(schema: dict[str, Any], task: Task) -> dict[str, Any]:
    """Some tasks' tickets have text for an id, which the tools' schemas would refuse."""
    parameters = schema["parameters"]["properties"]
    tickets = task["initial_config"].get("TicketAPI", {}).get("ticket_queue", ())
    if "ticket_id" in parameters and any(isinstance(ticket.get("id"), str) for ticket in tickets):
        parameters["ticket_id"]["type"] = ["integer", "string"]
    return schema


def find_mistake(task: Task, made: Sequence[list[Call]]) -> str | None:
    """BFCL's checker plays the calls made for each request, and its own, and compares states and results."""
    classes = load_classes(task)
    sides = {"policy": Simulators(task, classes), "policy_ground_truth": Simulators(task, classes)}
    expected = own_answer(task, sides["policy"])
    # The checker only passes `initial_config` on to the runner.
    entry = {"id": task.id, "involved_classes": task["involved_classes"], "initial_config": sides}
    steps = [[calls] if calls else [] for calls in made]
    result = _checker().multi_turn_checker(steps, expected, entry, task["category"], "policy")
    return None if result["valid"] else str(result["error_message"])


def _run_calls(
    *, func_call_list: list[Call], initial_config: dict[str, Simulators], model_name: str, **unused: Any
) -> tuple[list[str], dict[str, Any]]:
    """In place of BFCL's runner, which evaluates each call as Python and keeps its simulators for ever."""
    simulators = initial_config[model_name]
    return [simulators.run(call) for call in func_call_list], simulators.instances


def _as_text(result: Any) -> str:
    if isinstance(result, dict):
        with suppress(TypeError, ValueError):
            return json.dumps(result)
    return str(result)


@cache
def _checker() -> Any:
    is_empty = load_module(RUNNER).is_empty_execute_response
    runner = SimpleNamespace(execute_multi_turn_func_call=_run_calls, is_empty_execute_response=is_empty)
    return load_module(CHECKER, {RUNNER: runner})


@cache
def _backends() -> Any:
    return load_module("bfcl_eval.constants.executable_backend_config")
