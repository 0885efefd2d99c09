"""Every query that the page makes. A query names a run by its index in the list, and never by a path."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, Json, ValidationError

from freewheel.dashboard import episodes
from freewheel.dashboard.comparison import compare_sides
from freewheel.dashboard.devices import device_usage
from freewheel.dashboard.overview import describe
from freewheel.dashboard.run_reader import RunReader
from freewheel.dashboard.tools import tool_usage
from freewheel.errors import InputError, suggest
from freewheel.store.search import Filter, Order

LAST = 2**53
Index = Annotated[int, Field(ge=0, le=LAST)]


class QueryParameters(BaseModel):
    """The parameters of all queries, validated in one place. Each query reads those that it needs."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    run: Index = 0
    first: Index = 0
    last: Index = LAST
    keys: Json[list[str]] = Field(default_factory=list)
    evaluation: str = ""
    source: str | None = None
    task: str | None = None
    state: str | None = None
    ending: str | None = None
    least: float | None = None
    most: float | None = None
    tool: str | None = None
    text: Annotated[str, Field(max_length=2000)] = ""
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


def _curves(run: RunReader, query: QueryParameters) -> dict[str, Any]:
    with run.refreshed():
        return {key: run.metrics.curve(key, query.first, query.last) for key in query.keys}


def _task_map(run: RunReader, query: QueryParameters) -> dict[str, Any]:
    with run.refreshed():
        return run.task_map.grid(query.source, query.first, query.last, query.top, query.bottom)


QUERIES: dict[str, Callable[[RunReader, QueryParameters], Any]] = {
    "run": lambda run, _: describe(run),
    "curves": _curves,
    "episodes": lambda run, query: episodes.find(run, query.filter, query.text, query.order, query.after),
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
        problems = (f"{problem['loc'][0]}: {problem['msg']}." for problem in error.errors())
        raise InputError(" ".join(problems)) from None
    if name == "comparison":
        return compare_sides(runs, query.evaluation, query.a, query.b, query.by, query.value)
    if query.run >= len(runs):
        raise InputError(f"run: there is no run {query.run}. The last is {len(runs) - 1}.")
    return QUERIES[name](runs[query.run], query)
