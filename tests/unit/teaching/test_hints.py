"""What each kind of hint holds."""

import pytest

from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.errors import InputError
from freewheel.records import Episode, Task
from freewheel.teaching.hints import DemonstrationFailed, Hints

from support.models import trace_of
from support.runs import write_recipe
from support.task_sources import with_sources


def hints_for(tmp_path, env, group, **settings):
    async def main(source):
        return await Hints(AlgorithmSettings(**settings), source).for_group(group)

    return with_sources(write_recipe(tmp_path, env, tools={"workers": 0}), main)


def attempt(text, reward):
    """Its prompt has a worked example."""
    messages = []
    for answer in ("an example", text):
        messages += [{"role": "user", "content": "?"}, {"role": "assistant", "content": answer}]
    traces = [trace_of([1], [2] * len(text))]
    return Episode(Task({}), messages=messages, reward=reward, traces=traces, turn_rewards=[reward])


def test_a_sibling_is_the_shortest_of_the_best_and_is_not_shown_to_itself(tmp_path):
    group = [attempt("a", 0.0), attempt("long", 1.0), attempt("ok", 1.0)]
    assert hints_for(tmp_path, "Echo", group, hint="sibling") == ["ok", "ok", ""]
    assert hints_for(tmp_path, "Echo", group[:1] * 2, hint="sibling") == ["", ""]


def test_a_demonstration_is_played_on_the_groups_task(tmp_path):
    call = '<tool_call>\n{"name": "shout", "arguments": {"word": "owl"}}\n</tool_call>'
    group = [Episode(Task({"word": "owl"}))] * 2
    assert hints_for(tmp_path, "Echo", group, hint="demonstration") == [f"{call}\nOWL"] * 2
    with pytest.raises(DemonstrationFailed, match=r"task 7 of source.toy failed"):
        hints_for(tmp_path, "Echo", [Episode(Task({"id": 7}))], hint="demonstration")


@pytest.mark.parametrize(("value", "hint"), [("owl", "owl"), (0, "0"), (["é"], '["é"]'), (None, "")])
def test_a_reference_is_the_tasks_column(tmp_path, value, hint):
    group = [Episode(Task({"word": value}))]
    assert hints_for(tmp_path, "Echo", group, hint="reference", hint_column="word") == [hint]


def test_a_source_that_has_no_such_hint_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"Letters of source.toy has no demonstrations"):
        hints_for(tmp_path, "Letters", [], hint="demonstration")
    with pytest.raises(InputError, match=r"a value for 'wort'. Did you mean 'word'"):
        hints_for(tmp_path, "Echo", [], hint="reference", hint_column="wort")
