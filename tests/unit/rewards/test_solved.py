"""Shaping never changes whether a task counts as solved: the answer is right, or the recipe is asked."""

import pytest

from freewheel.commands.curate import _passes_by_totals
from freewheel.monitoring.eval_scores import score
from freewheel.records import Episode, Task
from freewheel.rewards.solved import SolvedRule, SolvedUnclear

from support.chats import eval_settings


def judge(rewards, env="test", **reward):
    return SolvedRule(eval_settings(env=env, reward=reward)).judge(rewards)


@pytest.mark.parametrize(
    ("right", "wrong", "settings"),
    [
        ({"correct": 1, "length": -0.01}, {"correct": 0, "length": -0.01}, {}),
        ({"correct": 1, "format": 1}, {"correct": 0, "format": 1}, {}),
        ({"Correct": 2, "format": 1}, {"format": 1}, {}),
        ({"correct": 1}, {"correct": 0}, {"weights": {"correct": 0.5}}),
        ({"answer": 1, "cited": 0}, {"answer": 0.6, "cited": 0.6}, {}),
        ({"reward": 1, "turn": -0.03}, {"reward": 0, "turn": -0.01}, {}),
        ({"exact": 1, "length": -0.2}, {"exact": 0, "length": 0}, {}),
        ({"exact": 1, "tokens": 40}, {"exact": 0, "tokens": 9}, {"weights": {"tokens": -0.001}}),
        ({"exact": 1, "style": 0}, {"exact": 0, "style": 1}, {"solved": "exact"}),
        ({"reward": 1}, {"reward": -1}, {}),
        ({"reward": 10}, {"reward": 0.1}, {}),
        ({"reward": 0.99}, {"reward": 0.6}, {"solved_at": 0.9}),
        ({"reward": -3}, {"reward": -30}, {"solved_at": -10}),
        ({"reward": 1}, {"reward": 0.8}, {"env": "reasoning-gym:maze"}),
    ],
)
def test_a_right_answer_is_solved_and_a_wrong_one_is_not(right, wrong, settings):
    assert judge([right, wrong, {}], **settings) == [True, False, False]


@pytest.mark.parametrize(
    ("rewards", "key"),
    [
        ([{"exact": 0, "format": 1}], "solved to one of: exact, format"),
        ([{"exact": -1, "format": 1}], "solved to one of"),
        ([{"format": 1}, {"exact": 1, "format": 1}], "solved to one of"),
        ([{"exact": -0.5, "format": 1}], "solved to one of"),
        ([{"format_ok": 1}], "solved to one of"),
        ([{"reward": 0, "turn": 1}], "solved to one of"),
        ([{"reward": 0.99}, {"reward": 0}], "solved_at"),
        ([{"reward": 0.99}, {"reward": 1}], "solved_at"),
        ([{"reward": 0.7}, {"reward": 0.1}], "solved_at"),
        ([{"correct": 0.99}], "solved_at"),
        ([{"reward": 2}, {"reward": 1}], "solved_at"),
    ],
)
def test_the_recipe_is_asked_where_the_rewards_do_not_say(rewards, key):
    with pytest.raises(SolvedUnclear, match=f"eval.val.reward.{key}"):
        judge(rewards)


def test_a_count_of_mistakes_is_not_taken_for_the_outcome():
    with pytest.raises(SolvedUnclear):
        judge([{"mistakes": 1}, {"mistakes": 0}], weights={"mistakes": -1})


def test_a_graded_score_is_solved_at_full_marks():
    scores = [0, 0.25, 0.375, 0.625, 0.875, 1]
    assert judge([{"reward": value} for value in scores]) == [False] * 5 + [True]
    with pytest.raises(SolvedUnclear):
        judge([{"reward": value} for value in (0.99, *scores)])


def evaluated(parts, **reward):
    episode = Episode(Task({}), reward=sum(parts.values()), reward_parts=parts)
    return score([episode], eval_settings(reward=reward))


def test_pass_at_1_goes_by_the_outcome():
    assert evaluated({"correct": 1, "length": -0.01}).metrics["pass@1"] == 1
    assert evaluated({"correct": 0, "format": 1}).metrics["pass@1"] == 0


@pytest.mark.parametrize(("reward", "words"), [({}, "isn't clear"), ({"solved": "exakt"}, "mean 'exact'")])
def test_an_evaluation_keeps_its_reward_when_it_can_give_no_pass_rate(reward, words):
    scores = evaluated({"exact": 0, "format": 1}, **reward)
    assert scores.metrics["reward"] == 1 and "pass@1" not in scores.metrics and words in scores.question


def evaluated_alone(rewards, env="own.py:Env", **reward):
    episodes = [Episode(Task({}), group, group=group, reward=value) for group, value in enumerate(rewards)]
    return score(episodes, eval_settings(env=env, reward=reward))


@pytest.mark.parametrize("rewards", [(0.8, 0.3), (0.5, 0), (0.1, 0), (-3, -30), (0, -0.4)])
def test_a_reward_that_never_reaches_1_has_no_pass_rate_until_the_recipe_says_what_solves(rewards):
    scores = evaluated_alone(rewards)
    assert "pass@1" not in scores.metrics
    assert "eval.val.reward.solved_at" in scores.question
    assert evaluated_alone(rewards, solved_at=rewards[0]).metrics["pass@1"] == 0.5
    assert evaluated_alone(rewards, solved_at=1).metrics["pass@1"] == 0
    assert _passes_by_totals({"a": list(rewards)}, eval_settings(env="own.py:Env")) == {}


@pytest.mark.parametrize(
    ("rewards", "env", "pass_rate"),
    [
        ((0, 0), "own.py:Env", 0),
        ((-1, -1), "own.py:Env", 0),
        ((1, 0.8, 0.3, 0), "own.py:Env", 0.25),
        ((0.8, 0.3), "search", 0),
        ((0.8, 0.3), "reasoning-gym:maze", 0),
    ],
)
def test_a_pass_rate_that_the_rewards_or_the_environment_make_clear_is_reported(rewards, env, pass_rate):
    assert evaluated_alone(rewards, env).metrics["pass@1"] == pass_rate


def test_a_sweep_with_totals_alone_is_kept_where_they_are_clear():
    assert _passes_by_totals({"a": [1, 0, 1], "b": [0, 0.1, 0]}, eval_settings()) == {"a": 2, "b": 0}
    assert _passes_by_totals({"a": [1, 0, 1], "b": [2, 0, 0]}, eval_settings()) == {}
