"""The python, search and data environments: their tasks, their rewards and their recipes."""

import json

import pytest

from freewheel.chat.formats.hermes import format_call
from freewheel.envs.builtin.data.env import Data
from freewheel.envs.builtin.python.env import Python
from freewheel.envs.builtin.search.env import Search
from freewheel.rewards.verifiers import exact_match, f1, same_maths, same_value
from freewheel.rollout.scripted import demonstration, saying

from support.builtin_envs import play_scripts
from support.runs import RunFiles, freewheel, needs_sandbox


@pytest.mark.parametrize(
    ("env", "options", "best"),
    [pytest.param(Python, {}, 1, marks=needs_sandbox), (Search, {"citations": True}, 2), (Data, {}, 1)],
)
def test_demonstrations_solve_the_generated_tasks_and_the_splits_are_apart(env, options, best):
    train = env.tasks("train", options)
    val = env.tasks("val", options)
    assert len(val) == 48 and not {row["question"] for row in train} & {row["question"] for row in val}
    episodes = play_scripts(env, [demonstration] * 18, val[:18], **options)
    assert [episode.reward for episode in episodes] == [best] * 18
    for episode in episodes:
        assert episode.tool_calls and not any(call.error for call in episode.tool_calls)


@pytest.mark.parametrize(
    ("env", "tool", "arguments"),
    [
        pytest.param(Python, "python", {"code": "print(42)"}, marks=needs_sandbox),
        (Data, "sql", {"query": "SELECT 42"}),
    ],
)
def test_an_answer_that_only_a_tool_printed_earns_nothing(env, tool, arguments):
    turn = format_call(tool, arguments)
    episodes = play_scripts(env, [saying([turn, "41"]), saying([f"42\n{turn}"]), saying([turn, "42"])])
    assert "42" in episodes[0].tool_calls[0].result
    assert [episode.reward for episode in episodes] == [0, 0, 1]


@pytest.mark.parametrize(
    ("verifier", "answer", "truth", "score"),
    [
        (same_maths, "So it is $\\boxed{\\frac{2}{4}}$.", "1/2", 1),
        (same_maths, "0.5", "\\frac{1}{2}", 1),
        (same_maths, "\\boxed{1} or \\boxed{2}", "2", 0),
        (same_maths, "1, 2", "2", 0),
        (same_maths, "", "0", 0),
        (same_maths, "6*7", "42", 0),
        (same_maths, "\\boxed{\\binom{7}{2}}", "21", 0),
        (same_maths, "1/3+1/6", "1/2", 0),
        (same_maths, ".5", "1/2", 1),
        (same_maths, "\\boxed{x = 1,042}, so \\boxed{x = 1,042}", "1042", 1),
        (same_maths, "\\boxed{\\sqrt{8}}", "2\\sqrt{2}", 1),
        (exact_match, "5", "-5", 0),
        (exact_match, "C", "C++", 0),
        (exact_match, "US, 1000", "U.S. 1,000", 1),
        (exact_match, "The  Hague.", "hague", 1),
        (exact_match, "", "A", 0),
        (exact_match, "the", "A", 0),
        (f1, "new york city", "York", 0.5),
        (same_value, "1,234.0", "1234", 1),
        (same_value, "1234.4", "1234", 0),
        (same_value, "3.14159", "3.14", 1),
        (same_value, "-3", "3", 0),
    ],
)
def test_verifiers(verifier, answer, truth, score):
    assert verifier(answer, truth) == score


@pytest.mark.parametrize(
    ("recipe", "tool"),
    [pytest.param("python", "python", marks=needs_sandbox), ("search", "search"), ("data", "list_files")],
)
@pytest.mark.long
def test_a_built_in_recipe_trains_end_to_end(tmp_path, recipe, tool):
    warm_start = f'warm_start={{source = "{recipe}", episodes = 6, steps = 50, lr = 1e-2, batch_size = 3}}'
    small = [
        "model.name=tiny",
        "run.steps=2",
        "trainer.threads=1",
        "rollout.temperature=0.2",
        "eval.val.max_tasks=2",
    ]
    freewheel("train", recipe, warm_start, *small, "source.0.options.example=false", f"run.dir={tmp_path}")
    run = RunFiles(tmp_path)
    run.assert_counts_add_up()
    assert not run.summary["episodes"]["failed"] and len(run.evaluations) == 2
    assert json.loads((tmp_path / "usage.json").read_text())[recipe]["tools"][tool] > 0
