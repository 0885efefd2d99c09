"""Pairs tool results with their calls, for templates that can write a result only as the answer to one."""

from collections.abc import Sequence
from itertools import groupby

from freewheel.chat.reply import Calls
from freewheel.records import Message


def pair_results(messages: Sequence[Message]) -> list[Message]:
    """Each result gets the id of its call.

    One with no call, such as the error for a call that could not be parsed, becomes a user message. The
    template would drop it, or fail.
    """
    paired: list[Message] = []
    for is_result, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if not is_result:
            paired += run
            continue
        calls = _with_distinct_ids(paired[-1].get("tool_calls", ())) if paired else []
        if calls:
            paired[-1] = paired[-1] | {"tool_calls": calls}
        paired += _answers([call["id"] for call in calls], list(run))
    return paired


def _with_distinct_ids(calls: Calls) -> Calls:
    ids = {call["id"] for call in calls if isinstance(call.get("id"), str)}
    if len(ids) == len(calls):
        return calls
    return [call | {"id": f"unnamed_{index}"} for index, call in enumerate(calls)]


def _answers(call_ids: list[str], results: list[Message]) -> list[Message]:
    """A result that names none of the calls answers the first call that no result names."""
    named = [result.get("tool_call_id") for result in results]
    if len(named) == len(call_ids) and not all(id in named for id in call_ids):
        named = [None] * len(named)  # the calls were numbered anew, so an id that matches does so by chance
    spare_ids = [id for id in call_ids if id not in named]
    open_ids = list(call_ids)
    answers = []
    others = []
    for result, id in zip(results, named, strict=True):
        if id not in open_ids and spare_ids:
            id = spare_ids.pop(0)
        if id in open_ids:
            open_ids.remove(id)
            answers.append(result | {"tool_call_id": id})
        else:
            others.append({"role": "user", "content": result["content"]})
    return answers + others
