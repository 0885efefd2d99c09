"""`compare`, on folders that `eval` wrote and on a run's own evaluations."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from freewheel.chat.tokenizer_files import read_tokenizer
from freewheel.chat.vocabulary import Vocabulary
from freewheel.errors import InputError, RunError
from freewheel.image import FIRST_IMAGE_TOKEN
from freewheel.model.tiny_tokenizer import save_tiny_tokenizer
from freewheel.records import Episode, Task
from freewheel.redaction import KNOWN
from freewheel.store.database import Database
from freewheel.store.ledger import Ledger

from support.quizzes import command, evaluate_quiz, knows, write_quiz
from support.servers import says


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_quiz(tmp_path, eval=[{"by": ["kind"]}])


def compared(*arguments):
    return json.loads(command("compare", *arguments, "--json").stdout)["val"]


def write_run(rewards_by_step, row=lambda number: {"id": f"q{number}"}):
    """Each task has a list of rewards, in which None is a failure."""
    Path("run").mkdir()
    ids = iter(range(1000))
    with closing(Database(Path("run/episodes.db"))) as database, open("run/metrics.jsonl", "w") as metrics:
        for step, tasks in rewards_by_step.items():
            episodes = []
            for number, rewards in enumerate(tasks):
                episodes += [Episode(Task(row(number)), next(ids), reward=reward) for reward in rewards]
            Ledger(database).add_evaluated(episodes, step, "val")
            print(json.dumps({"step": step, "eval/val/episodes": 1, "eval/val/reward": 0}), file=metrics)


def test_two_evaluations_are_paired_by_task_and_by_category(recipe):
    evaluate_quiz(recipe, "a", knows(0, 1))
    evaluate_quiz(recipe, "b", knows(0, 2, 4, 6))
    result = compared("a", "b")
    overall = result["overall"]
    assert [overall[key] for key in ("tasks", "a", "b", "difference", "won", "lost")] == [
        8,
        0.25,
        0.5,
        0.25,
        3,
        1,
    ]
    # By hand: 3.5 wins and 1.5 losses in 10 give 0.2, with a variance of (0.5 - 0.04) / 10.
    assert (overall["low"], overall["high"]) == pytest.approx((-0.2204, 0.6204), abs=1e-4)
    assert {kind: part["difference"] for kind, part in result["by"]["kind"].items()} == {
        "even": 0.75,
        "odd": -0.25,
    }
    assert [task["task"] for task in result["won"]] == ["q2", "q4", "q6"]
    assert result["lost"] == [
        {"task": "q1", "a": 1, "b": 0, "a_episode": 1, "b_episode": 1, "by": {"kind": "odd"}}
    ]
    assert (result["notes"], result["prompts"]) == ([], None)
    text = command("compare", "a", "b").stdout
    assert "+0.250  -0.220 to +0.620" in text and "No clear difference" in text
    assert "No difference" in command("compare", "a", "a").stdout


def test_whatever_else_may_explain_a_difference_is_noted(recipe):
    evaluate_quiz(recipe, "a", lambda number: "yes" if number else "crash")
    changes = ["eval.val.max_tasks=5", "eval.val.temperature=1", "eval.val.options.hard=true"]
    evaluate_quiz(recipe, "b", knows(), *changes)
    result = compared("a", "b")
    assert (result["overall"]["tasks"], result["overall"]["a"]) == (5, 0.8)
    assert [note.rpartition(": ")[2] for note in result["notes"]] == [
        "3.",
        "1.",
        "The environment's code, its options or its reward changed between the two.",
        "options, temperature.",
    ]
    with pytest.raises(RunError):
        evaluate_quiz(recipe, "broken", lambda _: "crash")
    with pytest.raises(InputError, match="broken has no score"):
        compared("a", "broken")


def test_a_runs_steps_are_compared_and_a_failure_counts_as_the_worst_answer(recipe):
    write_run({0: [[0.1, 0.2, 0.3], [1, -1]], 5: [[1], [1]], 10: [[0.3, 0.2, 0.1], [None, -1]]})
    result = compared("run")
    assert (result["a"], result["b"], result["won"]) == ("run@0", "run@10", [])
    assert result["lost"] == [{"task": "q1", "a": 0, "b": -1, "a_episode": 3, "b_episode": 10, "by": {}}]
    assert compared("run@5", "run")["overall"]["difference"] == pytest.approx(-1.4)
    with pytest.raises(InputError, match="The steps that it has: 0, 5, 10"):
        compared("run@7", "run")
    with pytest.raises(InputError, match="only one side"):
        compared("run@5")


def test_an_evaluation_with_only_one_step_is_left_out_of_a_runs_own_comparison(recipe):
    write_run({0: [[0]], 5: [[1]]})
    with closing(Database(Path("run/episodes.db"))) as database:
        Ledger(database).add_evaluated([Episode(Task({}), 99, reward=1.0)], 5, "late")
    assert json.loads(command("compare", "run", "--json").stdout).keys() == {"val"}
    with pytest.raises(InputError, match="only one side"):
        compared("run", "--eval", "late")


def test_other_tasks_with_the_same_ids_are_not_paired(recipe):
    write_run({0: [[1]] * 8}, row=lambda number: {"id": f"q{number}", "number": 100 + number})
    evaluate_quiz(recipe, "b", knows())
    with pytest.raises(InputError, match="no task of val in common"):
        compared("run", "b")


def test_against_a_server_the_first_token_at_which_prompts_part_is_shown(recipe, tmp_path):
    secret = "hunter2-Xk91mQ"
    KNOWN.add([secret])
    (tmp_path / "tiny").mkdir()
    save_tiny_tokenizer(tmp_path / "tiny")
    encode = Vocabulary(read_tokenizer(tmp_path / "tiny")).encode

    def evaluate(out, fourth_prompt):
        def answer(number):
            status, body, headers = says(secret)
            body["prompt_token_ids"] = encode(fourth_prompt if number == 3 else "Hello")
            body["choices"][0]["token_ids"] = [7]
            return status, body, headers

        evaluate_quiz(recipe, out, answer, owner="vllm")

    evaluate("a", "Hello there")
    evaluate("b", "Hello\x1bthere")
    evaluate("c", f"Hello there {secret}")
    Path("tiny/tokenizer.json").rename("a/tokenizer.json")
    check = compared("a", "b")["prompts"]
    assert (check["prompts"], check["same_prompts"], check["same_episodes"]) == (8, 7, 7)
    found = check["first_difference"]
    assert [found[key] for key in ("task", "turn", "position", "before", "a")] == [
        "q3",
        1,
        5,
        "Hello",
        " there",
    ]
    assert '"\\u001bthere"' in command("compare", "a", "b").stdout
    assert compared("a", "c")["prompts"]["first_difference"]["b"] == "(hidden)"


def test_prompts_with_an_image_that_only_one_side_wrote_in_freewheels_ids_are_left_out(recipe):
    def evaluate(out, image_token):
        def answer(number):
            status, body, headers = says("yes")
            body["prompt_token_ids"] = [5, image_token if number < 3 else 6]
            body["choices"][0]["token_ids"] = [7]
            return status, body, headers

        evaluate_quiz(recipe, out, answer, owner="vllm")

    evaluate("own", FIRST_IMAGE_TOKEN)
    evaluate("vllm", 9)
    check = compared("own", "vllm")["prompts"]
    assert (check["prompts"], check["same_prompts"], check["first_difference"]) == (5, 5, None)
    assert compared("own", "own")["prompts"]["same_prompts"] == 8
