"""The calculator's arithmetic, tasks and reward."""

import asyncio
import json
import re
from pathlib import Path

import pytest
from pydantic import ValidationError

from freewheel.envs.builtin.calculator import Calculator, evaluate
from freewheel.envs.env import ToolError
from freewheel.records import Ending, Episode, Task, ToolCall

TASK = Task({"question": "What is 120 * 34?", "expression": "120 * 34", "answer": "4080"})


def score(final_text: str, ending: Ending = "answered") -> float:
    call = ToolCall("calculator", {"expression": TASK["expression"]}, result=TASK["answer"])
    episode = Episode(TASK, tool_calls=[call], final_text=final_text, ending=ending)
    return asyncio.run(Calculator().reward(episode))


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("2 + 3 * 4", "14"),
        (" (2 + 3) * 4\n", "20"),
        ("-5 - +2", "-7"),
        ("1 / 3", "1/3"),
        ("1 / 49 * 49", "1"),
        ("0.1 + 0.2", "3/10"),
        ("99999999999 * 99999999999", "9999999999800000000001"),
        ("-" * 198 + "1", "1"),
    ],
)
def test_arithmetic_is_exact(expression: str, result: str) -> None:
    assert evaluate(expression) == result


@pytest.mark.parametrize(
    "expression",
    [
        "",
        "1 +",
        "1 2",
        "(1",
        "()",
        "...",
        "2(3)",
        "7 // 2",
        "7 % 2",
        "1,000",
        "True",
        "'a' * 9",
        "1\0",
        "1\n+2",
    ],
)
def test_anything_but_arithmetic_is_refused(expression: str) -> None:
    with pytest.raises(ToolError, match="use only numbers"):
        evaluate(expression)


def test_code_is_not_run(tmp_path: Path) -> None:
    marker = tmp_path / "ran"
    with pytest.raises(ToolError):
        evaluate(f"open({str(marker)!r}, 'w')")
    assert not marker.exists()


@pytest.mark.parametrize(
    "expression",
    ["9 ** 9 ** 9", "1e999999999", "1 << 999999999", "9" * 5000, "9" * 40, "1 / " + "9" * 40, "(" * 999],
    ids=["power", "exponent", "shift", "long", "large", "small", "deep"],
)
def test_huge_numbers_are_refused(expression: str) -> None:
    with pytest.raises(ToolError):
        evaluate(expression)


@pytest.mark.parametrize("expression", ["1 / 0", "1 / (2 - 2)", "1 / 0.0"])
def test_division_by_zero_is_a_message_for_the_model(expression: str) -> None:
    with pytest.raises(ToolError, match="division by zero"):
        asyncio.run(Calculator().calculator(expression))


def test_the_bare_answer_is_rewarded() -> None:
    assert score("4080") == score(" 4080\n") == 1


@pytest.mark.parametrize("text", ["", "408", "40800", "-4080", "4080.", "It is 4080", "4079 4080"])
def test_other_text_earns_nothing_though_the_tool_printed_the_answer(text: str) -> None:
    assert score(text) == 0


@pytest.mark.parametrize("ending", ["max_turns", "max_tokens"])
def test_an_episode_cut_short_earns_nothing(ending: Ending) -> None:
    assert score("4080", ending) == 0


def test_splits_are_repeatable_and_share_no_problem() -> None:
    train = Calculator.tasks("train", {})
    val = Calculator.tasks("val", {})
    assert (len(train), len(val)) == (4000, 200)
    for key in ("question", "expression"):
        assert len({row[key] for row in train + val}) == 4200
    assert val == Calculator.tasks("val", {}) != Calculator.tasks("val", {"seed": 1})


def test_every_question_has_a_long_operand_and_the_right_answer() -> None:
    for row in Calculator.tasks("train", {}) + Calculator.tasks("val", {}):
        small, large = sorted(map(int, re.findall(r"\d+", row["question"])))
        answers = {"+": large + small, "-": large - small, "*": large * small}
        assert large >= 100
        assert row["answer"] == str(answers[row["expression"].split()[1]])


def test_unknown_options_and_splits_are_refused() -> None:
    with pytest.raises(ValidationError, match="digits"):
        Calculator.tasks("train", {"digits": 3})
    with pytest.raises(ValueError, match="'test'"):
        Calculator.tasks("test", {})


def test_the_worked_example_is_true_and_precedes_the_question() -> None:
    _, _, call, result, answer, question = asyncio.run(Calculator().reset(TASK))
    arguments = json.loads(call["tool_calls"][0]["function"]["arguments"])
    assert answer["content"] == result["content"] == asyncio.run(Calculator().calculator(**arguments))
    assert question == {"role": "user", "content": TASK["question"]}


def test_the_demonstration_earns_the_reward() -> None:
    env = Calculator()
    turns = env.demonstrate(TASK)
    result = asyncio.run(env.calculator(**next(turns)["arguments"]))
    assert score(turns.send(result)) == 1
