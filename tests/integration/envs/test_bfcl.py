"""The `bfcl` environment, on the published package. The first test to need it downloads 2 MB."""

import difflib
import json
import random
import re
import subprocess
import sys
from functools import cache

import pytest

from freewheel.chat.formats.hermes import format_call
from freewheel.envs.builtin.bfcl import multi_turn, package, single_turn
from freewheel.envs.builtin.bfcl.data import MULTI_TURN, SINGLE_TURN, read_category
from freewheel.envs.builtin.bfcl.env import Bfcl
from freewheel.envs.builtin.bfcl.split import near_copies
from freewheel.errors import InputError
from freewheel.records import Task, ToolCall

from support.chats import call, decode, play
from support.paths import ROOT

HIGH_LIMITS = {"max_turns": 60, "max_turn_tokens": 5000, "max_episode_tokens": 10**6}
REJECTED = {
    "live_simple_106-63-0",
    "live_simple_112-68-0",
    "live_multiple_862-181-3",
    "live_multiple_964-207-0",
}
FACTORIAL = call("math.factorial", '{"number": 5}')
RECTANGLE = call("area_rectangle.calculate", '{"length": 7, "breadth": 3}')
CIRCLE = call("area_circle.calculate", '{"radius": 5.0}')


@cache
def rows():
    return {row["id"]: row for category in (*SINGLE_TURN, *MULTI_TURN) for row in read_category(category)}


def played(id, *turns, **settings):
    return play(Bfcl, turns, task=rows()[id], **HIGH_LIMITS | settings)


def own_turns(id):
    task = Task(rows()[id])
    turns = []
    for calls in multi_turn.own_answer(task, multi_turn.Simulators(task, multi_turn.load_classes(task))):
        turns += [*(format_call(*tool_call) for tool_call in calls), "Done."]
    return turns


@pytest.mark.parametrize(
    ("id", "turn", "reward"),
    [
        ("simple_python_1", FACTORIAL, 1),
        ("simple_python_1", FACTORIAL * 2, 0),
        ("simple_python_1", FACTORIAL + "<tool_call>{", 0),
        ("simple_python_1", call("math.factorial", '{"number": 6}'), 0),
        ("simple_python_1", call("math.factorial", '{"number": "5"}'), 0),
        ("simple_python_1", call("math_factorial", '{"number": 5}'), 0),
        ("simple_python_1", "", 0),
        ("parallel_multiple_1", CIRCLE + RECTANGLE, 1),
        ("parallel_multiple_1", RECTANGLE, 0),
        ("parallel_multiple_1", RECTANGLE + call("area_circle.calculate", f'{{"radius": {10**400}}}'), 0),
        ("irrelevance_0", "No tool does that.", 1),
        ("irrelevance_0", FACTORIAL, 0),
        ("irrelevance_0", "<tool_call>{", 0),
        ("live_relevance_0-0-0", FACTORIAL, 1),
        ("live_relevance_0-0-0", "<tool_call>{", 0),
    ],
)
def test_a_single_turn_task_is_one_turn_scored_by_its_calls(id, turn, reward):
    episode = played(id, turn)
    assert (episode.reward, episode.turns, episode.info["mistake"] is None) == (reward, 1, bool(reward))


@pytest.mark.parametrize(
    ("id", "turn", "reward"),
    [
        ("irrelevance_0", "No. " * 100, 1),
        ("irrelevance_0", FACTORIAL * 9, 0),
        ("irrelevance_0", call("f", json.dumps({"text": "x" * 200})), 0),
        ("simple_python_1", FACTORIAL * 9, 0),
    ],
)
def test_a_turn_that_is_cut_short_counts_the_calls_that_it_began(id, turn, reward):
    episode = played(id, turn, max_turn_tokens=80)
    assert (episode.ending, episode.reward) == ("max_tokens", reward)


def test_a_task_with_no_tools_pays_only_for_no_call():
    id = next(row["id"] for row in rows().values() if row.get("function") == [])
    assert [played(id, turn).reward for turn in ("No.", FACTORIAL)] == [1, 0]


def test_the_prompt_has_json_schemas_types():
    prompt = decode(played("parallel_multiple_1", "").prompts[0])
    assert set(re.findall(r'"type": "(\w+)"', prompt)) == {"function", "object", "number"}


def test_the_checker_accepts_its_own_single_turn_answers_but_four():
    rejected = set()
    for row in rows().values():
        if row["category"] in SINGLE_TURN:
            calls = [ToolCall(**tool_call) for tool_call in single_turn.own_answer(Task(row))]
            if single_turn.find_mistake(Task(row), calls):
                rejected.add(row["id"])
    assert rejected == REJECTED


def test_arguments_of_any_shape_get_a_score():
    rng = random.Random(0)
    shapes = [None, True, 1, 10**400, 0.5, "", "a", [], [1], ["a"], [[]], [None], [{}], {}, {"a": [1]}]
    for row in rows().values():
        if row["category"] in SINGLE_TURN:
            calls = [ToolCall(**tool_call) for tool_call in single_turn.own_answer(Task(row))]
            for tool_call in calls:
                tool_call.arguments |= {name: rng.choice(shapes) for name in list(tool_call.arguments)[-1:]}
            assert isinstance(single_turn.find_mistake(Task(row), calls), str | None)


@pytest.mark.parametrize(
    "id",
    [
        "multi_turn_base_173",
        "multi_turn_miss_func_49",
        "multi_turn_miss_param_1",
        "multi_turn_long_context_55",
    ],
)
def test_a_multi_turn_task_needs_every_call_that_changes_its_state(id):
    turns = own_turns(id)
    assert played(id, *turns, tool_schemas=False).reward == 1
    assert played(id, *turns[1:], tool_schemas=False).reward == 0
    assert played(id, *turns, tool_schemas=False, max_turns=len(turns) - 1).reward == 0


def test_a_held_back_tool_comes_with_its_request():
    episode = played("multi_turn_miss_func_1", *own_turns("multi_turn_miss_func_1"))
    assert [(tool.name, tool.turn) for tool in episode.added_tools if tool.turn] == [("mv", 3)]
    assert ['"name": "mv", "desc' in decode(prompt) for prompt in episode.prompts[2:4]] == [False, True]
    assert episode.reward == 1


@pytest.mark.parametrize(("extra", "reward"), [(19, 1), (20, 0)])
def test_a_request_may_take_twenty_steps(extra, reward):
    turns = [call("pwd")] * extra + own_turns("multi_turn_base_1")
    assert played("multi_turn_base_1", *turns, tool_schemas=False).reward == reward


def test_what_the_model_writes_is_never_run_as_code(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    calls = [(code, {}), ("echo", {"content": code}), ("echo", {f"content={code}, file_name": "a"})]
    turn = "".join(format_call(*tool_call) for tool_call in [*calls, ("_load_scenario", {"scenario": {}})])
    episode = played("multi_turn_base_1", turn, *["Done."] * 4, tool_schemas=False)
    assert [tool_call.valid for tool_call in episode.tool_calls] == [False, True, False, False]
    assert json.loads(episode.tool_calls[1].result) == {"terminal_output": code}
    assert (episode.reward, list(tmp_path.iterdir())) == (0, [])
    assert not any(name.startswith("bfcl_eval") for name in sys.modules)


def test_near_copies_are_one_family():
    def row(question, tool, answer):
        messages = [[{"role": "user", "content": question}]]
        return {
            "category": "multiple",
            "question": messages,
            "function": [{"name": tool}],
            "ground_truth": answer,
        }

    made = [
        row("What is the area of a circle of radius 5?", "a", 0),
        row("what is the AREA of a circle of radius 12", "b", 1),
        row("Give me the area of a circle whose radius is 3 in total", "b", 2),
        row("Something else entirely", "c", 2),
        row("Give me the weather in Oslo", "b", 3),
    ]
    assert [list(map(made.index, family)) for family in near_copies(made)] == [[0, 1, 2, 3], [4]]


def test_no_validation_task_has_a_near_copy_in_training():
    def user_text(row):
        messages = [message for turn in row["question"] for message in turn]
        return " ".join(message["content"] for message in messages if message["role"] == "user")

    def questions(split, **options):
        tasks = Bfcl.tasks(split, {"categories": ["single_turn", "multi_turn"]} | options)
        return {row["id"]: user_text(row) for row in tasks}

    train = questions("train")
    val = questions("val")
    assert train.keys() | val.keys() == rows().keys() and not train.keys() & val.keys()
    assert questions("val", categories=["multiple"], max_characters=1500).keys() < val.keys()
    assert not {*map(str.lower, train.values())} & {*map(str.lower, val.values())}
    # By another measure than the split's own: the order of the words.
    trained = [text.lower().split() for text in train.values()]
    for text in list(val.values())[:60]:
        assert not difflib.get_close_matches(text.lower().split(), trained, n=1, cutoff=0.85), text


def test_the_first_tasks_are_spread_over_the_categories():
    assert [row["category"] for row in Bfcl.tasks("val", {})[: len(SINGLE_TURN)]] == list(SINGLE_TURN)
    with pytest.raises(ValueError, match=r"no category 'paralel'.*parallel"):
        Bfcl.tasks("val", {"categories": ["paralel"]})


def test_a_wheel_that_is_not_the_pinned_one_is_refused(tmp_path, monkeypatch):
    content = package.fetch()
    monkeypatch.setenv("FREEWHEEL_CACHE", str(tmp_path))
    (tmp_path / "bfcl").mkdir()
    (tmp_path / "bfcl" / package.WHEEL).write_bytes(content + b"\0")
    with pytest.raises(InputError, match="SHA-256 differs"):
        package.fetch()


def test_a_failed_download_says_where_to_put_the_wheel(tmp_path, monkeypatch):
    monkeypatch.setenv("FREEWHEEL_CACHE", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(InputError, match=f"No matching distribution.*put the wheel in {tmp_path}/bfcl"):
        package.fetch()
    assert not list((tmp_path / "bfcl").iterdir())


@pytest.mark.long
def test_own_answers_score_1_and_empty_ones_0_on_every_task():
    script = ROOT / "benchmarks" / "bfcl_answers.py"
    output = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert set(re.findall(r"^- (\S+):", output, re.MULTILINE)) == REJECTED
    table = re.findall(r"`(\w+)` \| (\d+) \| \d+ \| (\d+) \| 0 \|", output)
    assert len(table) == 15
    assert all(empty == (tasks if "irrelevance" in category else "0") for category, tasks, empty in table)
