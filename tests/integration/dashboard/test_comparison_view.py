"""Folders of `eval` and their comparison, in a real browser."""

import pytest

from freewheel.dashboard.report import save_report
from freewheel.dashboard.run_reader import watch
from freewheel.errors import RunError

from support.browsing import dashboard
from support.quizzes import evaluate_quiz, write_quiz
from support.servers import says
from support.stored_runs import run_id

MARKUP = "<img src=x onerror=alert()>"


def model(*known, wrong, odd_prompt=None):
    def answer(number):
        status, body, headers = says("yes" if number in known else wrong)
        body["prompt_token_ids"] = [5, 9 if number == odd_prompt else 6]
        body["choices"][0]["token_ids"] = [7]
        return status, body, headers

    return answer


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    parent = tmp_path_factory.mktemp("compared")
    recipe = write_quiz(parent, eval=[{"by": ["kind"]}])
    evaluate_quiz(recipe, parent / "before", model(0, 1, wrong=MARKUP), owner="vllm")
    evaluate_quiz(recipe, parent / "after", model(0, 2, 4, 6, wrong="no", odd_prompt=3), owner="vllm")
    with pytest.raises(RunError):
        evaluate_quiz(recipe, parent / "broken", lambda _: "crash")
    return [parent / name for name in ("before", "after", "broken")]


@pytest.fixture(scope="module")
def address(folders):
    with dashboard(*folders) as served:
        yield served.address


def answers(tab):
    return tab.find(".pair .column .speech").all_inner_texts()


def listed_tasks(tab):
    return tab.find(".changed .excerpt").all_inner_texts()


def test_the_difference_and_each_changed_task_are_shown_side_by_side(tab, address, folders):
    text = tab.open(address, "compare")
    assert "No clear difference" in text and "95% interval -0.220 to +0.620" in text
    assert "7 of 8 prompts" in text and "task q3, turn 1, at token 1" in text
    even = tab.find("tr", has_text="even").locator("td").all_inner_texts()
    assert even[:7] == ["even", "4", "0.250", "1.000", "3", "0", "+0.750"]
    assert listed_tasks(tab) == ["q2", "q4", "q6", "q1"]
    assert answers(tab) == [MARKUP, "yes"]
    left, right = (column.bounding_box() for column in tab.find(".pair .column").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]

    tab.click('.entry:has-text("q1")')
    assert answers(tab) == ["yes", "no"]
    tab.click('td a:text("odd")')
    assert listed_tasks(tab) == ["q1"]
    text = tab.click(".column >> nth=1 >> .onward")
    assert "Episode 1" in text and tab.find('[name="run"]').input_value() == run_id(folders[1])


def test_other_sides_can_be_chosen_even_after_one_that_has_no_score(tab, address, folders):
    before, after, broken = (f"{run_id(folder)}@0" for folder in folders)
    tab.open(address, "compare")
    assert "broken has no score" in tab.enter("b", broken)
    text = tab.enter("b", before)
    assert "No difference" in text and "No task was won or lost" in text
    assert "-0.250" in tab.enter("a", after)


def test_a_folder_of_eval_opens_on_its_own_episodes(tab, address, folders):
    assert tab.open(address, "overview").count("an evaluation") == 3
    tab.open(address, f"episodes?run={run_id(folders[2])}")
    assert sorted(tab.listed_ids()) == list(range(8))
    assert "can't be parsed" in tab.enter("state", "failed")
    assert "Traceback (most recent call last)" in tab.find(".pane details[open] pre").inner_text()
    tab.enter("last", "0")  # the step that was evaluated
    assert len(tab.listed_ids()) == 8
    assert "is an evaluation, and has no training steps" in tab.click("#views >> text=Devices")


def test_a_saved_report_has_the_comparison_or_a_single_folders_scores(tab, folders, tmp_path):
    save_report(watch(folders[:2]), tmp_path / "both.html")
    tab.open((tmp_path / "both.html").as_uri(), "compare")
    tab.click('.entry:has-text("q1")')
    assert answers(tab) == ["yes", "no"]

    save_report(watch(folders[1:2]), tmp_path / "one.html")
    address = (tmp_path / "one.html").as_uri()
    text = tab.open(address, "overview")
    assert "An evaluation of big" in text and "kind\teven\t1.000" in text
    assert "needs two evaluations" in tab.open(address, "compare")
