"""Every query that the page makes. A query names a run by its id, and never by a path."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Json, ValidationError

from freewheel.dashboard import episodes
from freewheel.dashboard.comparison import compare_sides
from freewheel.dashboard.devices import device_usage
from freewheel.dashboard.overview import describe
from freewheel.dashboard.run_reader import RunReader
from freewheel.dashboard.tools import tool_usage
from freewheel.errors import InputError, suggest
from freewheel.store.readers.search import Content, Filter, Order
from freewheel.store.text_index import CallProblem

LAST = 2**53
Index = Annotated[int, Field(ge=0, le=LAST)]
LONGEST_TEXT = 2000
_STEP_RULE = "A step must be a whole number, 0 or more"
_REWARD_RULE = "A reward must be a number"
_TASK_RULE = "A row of the task map must be a whole number, 0 or more"
RULES = {
    "first": _STEP_RULE,
    "last": _STEP_RULE,
    "least": _REWARD_RULE,
    "most": _REWARD_RULE,
    "top": _TASK_RULE,
    "bottom": _TASK_RULE,
    "id": "An episode's id must be a whole number, 0 or more",
    "text": f"The text to search for must have at most {LONGEST_TEXT:,} characters",
    "order": f"The order must be one of {', '.join(get_args(Order))}",
    "calls": f"The problem of a call must be one of {', '.join(get_args(CallProblem))}",
}
"""What an error says about each parameter that a user can type, in a filter or in the address."""


class QueryParameters(BaseModel):
    """The parameters of all queries, validated in one place. Each query reads those that it needs."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    run: str | None = None
    first: Index = 0
    last: Index = LAST
    # Pydantic's own parser refuses a lone surrogate, which a reward part's name may have.
    keys: Annotated[list[str], BeforeValidator(json.loads)] = Field(default_factory=list)
    evaluation: str = ""
    source: str | None = None
    task: str | None = None
    state: str | None = None
    ending: str | None = None
    least: float | None = None
    most: float | None = None
    tool: str | None = None
    counted: bool = False
    calls: CallProblem | None = None
    text: Annotated[str, Field(max_length=LONGEST_TEXT)] = ""
    order: Order = "newest"
    after: Json[tuple[float, Index]] | None = None
    id: Index = 0
    evaluated: bool = False
    top: Index = 0
    bottom: Index | None = None
    a: str = ""
    b: str = ""
    by: str = ""
    value: str | None = None

    @property
    def filter(self) -> Filter:
        names = {field.name for field in fields(Filter)}
        return Filter(**self.model_dump(include=names, exclude_unset=True))

    @property
    def content(self) -> Content:
        return Content(self.text, self.calls, self.tool)


def _curves(run: RunReader, query: QueryParameters) -> dict[str, Any]:
    with run.refreshed():
        return {key: run.metrics.curve(key, query.first, query.last) for key in query.keys}


def _task_map(run: RunReader, query: QueryParameters) -> dict[str, Any]:
    with run.refreshed():
        return run.task_map.grid(query.source, query.first, query.last, query.top, query.bottom)


QUERIES: dict[str, Callable[[RunReader, QueryParameters], Any]] = {
    "run": lambda run, _: describe(run),
    "curves": _curves,
    "episodes": lambda run, query: episodes.find(run, query.filter, query.content, query.order, query.after),
    "lookup": lambda run, query: episodes.look_up(run, query.text),
    "count": lambda run, query: episodes.count(run, query.filter),
    "episode": lambda run, query: episodes.details(run, query.id, query.evaluated),
    "tokens": lambda run, query: episodes.tokens(run, query.id, query.evaluated),
    "group": lambda run, query: episodes.group(run, query.id, query.evaluated),
    "task": lambda run, query: episodes.task_history(run, query.filter),
    "audits": lambda run, query: episodes.audits(run, query.filter),
    "tools": lambda run, query: tool_usage(run, query.first, query.last),
    "map": _task_map,
    "devices": lambda run, query: device_usage(run, query.first, query.last),
}


def run_query(runs: Sequence[RunReader], name: str, parameters: Mapping[str, Any]) -> Any:
    if name == "changes":
        return [run.change_markers() for run in runs]
    if name not in QUERIES and name != "comparison":
        raise InputError(f"There is no query '{name}'. {suggest(name, QUERIES)}")
    try:
        query = QueryParameters.model_validate(dict(parameters))
    except ValidationError as error:
        names = dict.fromkeys(str(problem["loc"][0]) for problem in error.errors())
        raise InputError(" ".join(_explain(name, parameters[name]) for name in names)) from None
    if name == "comparison":
        return compare_sides(runs, query.evaluation, query.a, query.b, query.by, query.value)
    return QUERIES[name](find_run(runs, query.run), query)


def find_run(runs: Sequence[RunReader], id: str | None) -> RunReader:
    """With no `id`, the first."""
    for run in runs:
        if id in (None, run.id):
            return run
    raise InputError(f"This dashboard doesn't show the run {id}.")


def _explain(name: str, value: Any) -> str:
    if name in RULES:
        return f"{RULES[name]}, not “{value!s:.40}”."
    return f"The address can't have {name}={value!s:.40}."
