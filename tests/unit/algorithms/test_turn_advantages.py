import pytest
from pytest import approx

import freewheel as fw
from freewheel.algorithms.observations import label_observations
from freewheel.algorithms.turn_advantages import Turns, gigpo, rebn, turn_group
from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.records import Episode, Task

from support.chats import play
from support.models import make_record, trace_of


def advantages(function, rewards, observations=None, groups=None, **settings):
    chosen = {"advantage": "turn-group"} if function is turn_group else {"name": function.__name__}
    settings = AlgorithmSettings(**chosen, **settings)
    traces = [[trace_of(*[[1], [2]] * len(turns))] for turns in rewards]
    record = make_record(traces, rewards, groups, observations=observations)
    return function(Turns.of(record, settings.gamma), settings).tolist()


def test_rebn_by_hand():
    assert advantages(rebn, [[0, 1], [0]], gamma=0.9) == approx([0.484, 0.666, -1.150], abs=1e-3)


def test_turn_group_by_hand():
    # The first group's returns are 0.81, 0.9, 1, 0 and 0, and their mean is 0.542.
    rewards = [[0, 0, 1], [0, 0], [3], [5]]
    found = advantages(turn_group, rewards, groups=[0, 0, 1, 1], gamma=0.9, divide_by_std=False)
    assert found == approx([0.268, 0.358, 0.458, -0.542, -0.542, -1, 1])


def test_gigpo_by_hand():
    rewards = [[0, 1], [0, 0, 0]]
    observations = [0, 1, 0, 2, 3]
    assert advantages(gigpo, rewards, observations) == approx([1.075, 0.6, -0.875, -0.4, -0.4])
    assert advantages(gigpo, rewards, observations, gigpo_weight=0) == approx([0.6, 0.6, -0.4, -0.4, -0.4])
    # The totals' sample deviation is sqrt(0.3), and two different values lie 1 / sqrt(2) from their mean.
    standardised = advantages(gigpo, rewards, observations, divide_by_std=True)
    assert standardised[:2] == approx([0.6 / 0.3**0.5 + 0.5**0.5, 0.6 / 0.3**0.5], abs=1e-4)


def test_gigpo_prefers_the_shorter_of_two_successes_and_keeps_groups_apart():
    found = advantages(gigpo, [[1], [0, 1], [5]], [0, 0, 1, 2], groups=[7, 7, 8])
    assert found == approx([0.025, -0.025, 0, 0])


@pytest.mark.parametrize("function", [rebn, gigpo])
def test_returns_that_differ_only_by_rounding_give_no_advantage(function):
    assert advantages(function, [[0.3], [0.1 + 0.2]], [0, 0]) == [0, 0]


def episode(group, turns, *texts):
    """An empty text is a turn of the assistant's."""
    messages = [
        {"role": "tool" if text else "assistant", "content": text, "tool_call_id": object()} for text in texts
    ]
    return Episode(Task({"id": "1"}), group=group, messages=messages, turn_rewards=[0.0] * turns)


def test_turns_of_one_group_that_answer_the_same_messages_share_a_label():
    episodes = [
        episode(0, 2, "start", "", "hall", ""),
        episode(0, 4, "start", "", "attic", "", "hall", "", "hall", "attic", "", "end"),
        episode(1, 1, "start", ""),
    ]
    assert label_observations(episodes) == [0, 1, 0, 2, 1, 3, 4]


def test_examples_in_the_prompt_are_not_turns_and_unknown_observations_match_nothing():
    with_example = episode(0, 1, "example", "", "start", "")
    several_conversations = episode(0, 2, "start", "")
    assert label_observations([with_example, with_example, several_conversations]) == [0, 0, 1, 2]


class Interrupter(fw.Env):
    """Answers "hint" with an exchange of its own."""

    def reset(self, task):
        return "start"

    def respond(self, text):
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]
        return [*exchange, {"role": "user", "content": "hall"}] if text == "hint" else "hall"

    def reward(self, episode):
        return 0.0


def test_an_assistant_message_that_the_environment_wrote_is_part_of_an_observation():
    episodes = [play(Interrupter, turns, max_turns=3) for turns in (["hint", "go", "go"], ["go"] * 3)]
    assert label_observations(episodes) == [0, 1, 2, 0, 2, 2]


def test_messages_that_form_a_tree_give_no_observations():
    branched = episode(0, 2, "start", "", "aside", "made up", "", "hall", "")
    branched.branches = [(2, None)]
    assert label_observations([branched, branched]) == [0, 1, 2, 3]
