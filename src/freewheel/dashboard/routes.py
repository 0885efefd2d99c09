"""All that the page can ask. A question names a run by its place in the list, and never by a path."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, Json, ValidationError

from freewheel.dashboard import episodes
from freewheel.dashboard.devices import device_usage
from freewheel.dashboard.overview import describe
from freewheel.dashboard.run_reader import RunReader
from freewheel.dashboard.tools import tool_usage
from freewheel.errors import InputError, suggest
from freewheel.store.search import Filter, Order

LAST = 2**53
Whole = Annotated[int, Field(ge=0, le=LAST)]


class Asked(BaseModel):
    """A question's parameters. Each question reads the ones that it needs."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    run: Whole = 0
    first: Whole = 0
    last: Whole = LAST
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
    after: Json[tuple[float, Whole]] | None = None
    id: Whole = 0
    evaluated: bool = False
    top: Whole = 0
    bottom: Whole | None = None

    @property
    def filter(self) -> Filter:
        return Filter(**self.model_dump(include={each.name for each in fields(Filter)}, exclude_unset=True))


def _curves(run: RunReader, asked: Asked) -> dict[str, Any]:
    with run.caught_up():
        return {key: run.metrics.curve(key, asked.first, asked.last) for key in asked.keys}


def _task_map(run: RunReader, asked: Asked) -> dict[str, Any]:
    with run.caught_up():
        return run.task_map.grid(asked.source, asked.first, asked.last, asked.top, asked.bottom)


QUESTIONS: dict[str, Callable[[RunReader, Asked], Any]] = {
    "run": lambda run, _: describe(run),
    "curves": _curves,
    "episodes": lambda run, asked: episodes.find(run, asked.filter, asked.text, asked.order, asked.after),
    "count": lambda run, asked: episodes.count(run, asked.filter),
    "episode": lambda run, asked: episodes.whole(run, asked.id, asked.evaluated),
    "tokens": lambda run, asked: episodes.tokens(run, asked.id, asked.evaluated),
    "group": lambda run, asked: episodes.group(run, asked.id, asked.evaluated),
    "task": lambda run, asked: episodes.task_history(run, asked.filter),
    "audits": lambda run, asked: episodes.audits(run, asked.filter),
    "tools": lambda run, asked: tool_usage(run, asked.first, asked.last),
    "map": _task_map,
    "devices": lambda run, asked: device_usage(run, asked.first, asked.last),
}


def answer(runs: Sequence[RunReader], question: str, parameters: Mapping[str, Any]) -> Any:
    if question == "pulse":
        return [run.pulse() for run in runs]
    if question not in QUESTIONS:
        raise InputError(f"There is no question '{question}'. {suggest(question, QUESTIONS)}")
    try:
        asked = Asked.model_validate(dict(parameters))
    except ValidationError as error:
        problems = (f"{each['loc'][0]}: {each['msg']}." for each in error.errors())
        raise InputError(" ".join(problems)) from None
    if asked.run >= len(runs):
        raise InputError(f"run: there is no run {asked.run}. The last is {len(runs) - 1}.")
    return QUESTIONS[question](runs[asked.run], asked)
