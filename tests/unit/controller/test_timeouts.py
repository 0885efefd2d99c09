"""A limit that the policy exceeds is no way out of a bad reward, and an outage penalises nothing."""

import subprocess
from collections import Counter
from statistics import fmean

import pytest

from freewheel.config.sections.rollout import ToolSettings
from freewheel.envs.runtime.faults import as_fault
from freewheel.errors import RunError, Unscored
from freewheel.records import ToolCall

from support.chats import eval_settings
from support.simulated.rollouts import RunWithLimits
from support.virtual_time import now


def calling(tool, episode, outcome):
    episode.tool_calls.append(ToolCall(tool, {}, fault="timeout" if outcome == "time" else None))
    return outcome


@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.parametrize("share", [0.04, 1 / 6, 0.5])
def test_scattered_time_outs_are_trained_on_as_if_they_scored_0(share, mode):
    run = RunWithLimits(lambda chance, _: "time" if chance.random() < share else 1.0, mode=mode).run()
    assert run.penalized_share > 0.7
    assert {(episode.reward, episode.ending, *episode.turn_rewards) for episode in run.penalized} == {
        (0, "timeout", 0)
    }
    assert run.times("episode_penalized") and not run.times("source_paused")


def test_time_outs_are_penalized_from_the_first_steps_on():
    runs = [
        RunWithLimits(lambda chance, _: "time" if chance.random() < 1 / 6 else 1.0, steps=6, seed=seed).run()
        for seed in range(5)
    ]
    assert fmean(run.penalized_share for run in runs) > 0.8


@pytest.mark.parametrize("limit", ["max_turns", "max_tokens"])
def test_an_agent_that_raises_at_a_limit_is_trained_on_however_often_it_does(limit):
    run = RunWithLimits(lambda chance, _: limit if chance.random() < 0.9 else 1.0).run()
    assert run.penalized_share > 0.98
    assert {episode.ending for episode in run.penalized} == {limit}


def test_a_time_out_scores_no_better_than_the_worst_answer():
    run = RunWithLimits(lambda chance, _: chance.choice(["time", -3.0, -3.0, -2.0, -2.0, -1.0])).run()
    assert {episode.reward for episode in run.penalized} == {-3.0}


def test_a_time_out_erases_no_penalty_that_a_turn_had_earned():
    def outcome(chance, episode):
        if chance.random() > 1 / 6:
            return 1.0
        episode.credits.append((0, "damage", -2.0))
        return "time"

    run = RunWithLimits(outcome, steps=8)
    run.task_source.settings = eval_settings(reward={"weights": {"damage": 2.5}})
    assert {episode.reward for episode in run.run().penalized} == {-5.0}


def test_time_outs_that_gather_on_hard_tasks_are_penalized():
    def outcome(chance, episode):
        return "time" if episode.group % 10 == 0 and chance.random() < 0.6 else 1.0

    assert RunWithLimits(outcome).run().penalized_share > 0.8


def test_a_tool_that_always_takes_too_long_is_the_policys_choice():
    def outcome(chance, episode):
        return calling("ponder", episode, "time") if chance.random() < 1 / 6 else 1.0

    assert RunWithLimits(outcome).run().penalized_share > 0.8


def test_other_faults_are_never_scored():
    run = RunWithLimits(lambda chance, _: "fault" if chance.random() < 1 / 6 else 1.0).run()
    assert run.times("episode_failed") and not run.penalized


@pytest.mark.parametrize("seed", [0, 3])
@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.parametrize("kind", ["all", "half", "one tool", "at a limit"])
def test_an_outage_penalizes_nothing(kind, mode, seed):
    def outcome(chance, episode):
        is_down = 25 + seed <= now() < 55
        if kind == "one tool" and chance.random() < 0.3:
            return calling("search", episode, "time" if is_down else 1.0)
        if kind == "at a limit" and is_down:
            return chance.choice(["fault", "fault", "max_tokens"])
        return "time" if is_down and (kind == "all" or (kind == "half" and chance.random() < 0.5)) else 1.0

    run = RunWithLimits(outcome, seed=seed, mode=mode, patience=1000.0).run()
    assert sum(episode.error is not None for episode in run.played) > 10
    # The first agent to raise at a limit can't be told from one that does so on a good day.
    assert len(run.penalized) <= (2 if kind == "at a limit" else 0)


@pytest.mark.parametrize("seed", range(18))
def test_time_outs_never_deadlock_a_run_or_lose_an_episode(seed):
    def outcome(chance, episode):
        return "time" if 10 < now() < 10 + seed else chance.choice(["time", "fault", 1.0, 0.0, 1.0, 0.0])

    run = RunWithLimits(
        outcome,
        steps=15,
        seed=seed,
        group_size=[1, 2, 8][seed % 3],
        stragglers=["wait", "retry", "trim"][seed // 3 % 3],
        max_staleness=seed % 4,
        patience=1e6,
    ).run()
    assert run.step == 15
    assert max(Counter(episode.id for episode in run.episodes).values()) == 1


def test_an_outage_of_minutes_does_not_end_a_run_that_was_working():
    patience = ToolSettings().patience
    run = RunWithLimits(lambda *_: "fault" if 10 < now() < 10 + 15 * 60 else 1.0, patience=patience).run()
    assert run.step == 30
    assert len(run.times("source_paused")) == len(run.times("source_resumed")) == 1


def test_an_outage_ends_for_an_agent_that_mostly_raises_at_a_limit():
    def outcome(chance, _):
        if 15 < now() < 75:
            return "fault"
        return "max_turns" if chance.random() < 0.9 else 1.0

    (resumed,) = RunWithLimits(outcome, patience=ToolSettings().patience).run().times("source_resumed")
    assert 75 < resumed < 400


@pytest.mark.parametrize("failure", ["fault", "time", "max_turns"])
@pytest.mark.parametrize("working", [0, 3])
def test_an_environment_that_has_hardly_worked_still_stops_at_once(working, failure):
    def outcome(chance, episode):
        return 1.0 if episode.id < working and failure != "max_turns" else failure

    run = RunWithLimits(outcome, patience=ToolSettings().patience)
    with pytest.raises(RunError, match="it took too long"):
        run.run()
    assert run.seconds < 40


class ConnectTimeout(TimeoutError):
    """As HTTP libraries name it."""


class MaxTurnsExceeded(Exception):
    """As OpenAI's Agents SDK names it."""


@pytest.mark.parametrize(
    ("error", "limit"),
    [
        (TimeoutError(), "time"),
        (subprocess.TimeoutExpired("grade", 1), "time"),
        (MaxTurnsExceeded(), "max_turns"),
        (ConnectTimeout(), None),
        (ConnectionError(), None),
        (Unscored("it timed out"), None),
        (KeyError("timeout"), None),
    ],
)
def test_which_exceptions_say_that_a_limit_was_exceeded(error, limit):
    assert as_fault("reward", error).exceeded == limit
