"""What the built-in environments that answer a question have in common."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

from pydantic import BaseModel, ConfigDict

from freewheel.chat.messages import as_messages
from freewheel.datafiles.columns import column, is_blank
from freewheel.errors import InputError, suggest
from freewheel.records import Episode, Message, Task
from freewheel.rewards.truths import accepted_answers

Row = TypeVar("Row")
VAL_TASKS = 48
TRAIN_TASKS = 10_000


class QuestionOptions(BaseModel):
    """The options that each of these environments has."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    example: bool = False
    """Whether the prompt has a worked example."""


def prompt(system: str, example: list[Message], task: Task, options: QuestionOptions) -> list[Message]:
    """A task's own system message goes after ours."""
    truths(task)  # a task with no answer fails now, and not after the model has played it
    messages = question_of(task)
    if messages[0]["role"] == "system":
        system = f"{system}\n\n{messages.pop(0)['content']}"
    return [{"role": "system", "content": system}, *(example if options.example else []), *messages]


def question_of(task: Mapping[str, Any]) -> list[Message]:
    """A task's question is text, or chat messages as in verl's `prompt`."""
    question = _required(task, "question")
    if not isinstance(question, list):
        return [{"role": "user", "content": str(question)}]
    try:
        return list(as_messages(question))
    except ValueError as error:
        raise InputError(f"a task's question is a list, but not of chat messages: {error}") from None


def final_answer(episode: Episode) -> str:
    """A turn that was cut short, or that also made a call, is not an answer."""
    return episode.final_text if episode.ending == "answered" else ""


def truths(task: Mapping[str, Any]) -> list[str]:
    """A task's answer may be a list of those that are accepted."""
    return accepted_answers(_required(task, "answer"))


def _required(task: Mapping[str, Any], field: str) -> Any:
    value = column(task, field)
    if isinstance(value, Mapping):
        raise InputError(
            f"a task's {field} is a table of {', '.join(value)}. Name the part that holds it, "
            f'as in columns = {{ {field} = "COLUMN.{next(iter(value), "PART")}" }}'
        )
    values = value if isinstance(value, list) else [value]
    if all(map(is_blank, values)):
        raise InputError(
            f"a task has no '{field}': {dict(task)!r:.200}. If another column holds it, "
            f'set columns = {{ {field} = "COLUMN" }}'
        )
    return value


def seeds_of(split: str, options: Mapping[str, Any]) -> range:
    """The seeds from which a split's tasks are generated. The splits share none."""
    count = options.get("train_tasks", TRAIN_TASKS)
    if type(count) is not int or count < 1:
        raise InputError(f"the option train_tasks is {count!r}. Give a whole number above 0")
    return cast(range, split_of(range(VAL_TASKS + count), split))


def split_of(rows: Sequence[Row], split: str) -> Sequence[Row]:
    splits = {"val": rows[:VAL_TASKS], "train": rows[VAL_TASKS:]}
    if split not in splits:
        raise InputError(f"there is no split '{split}'. {suggest(split, splits)}")
    return splits[split]
