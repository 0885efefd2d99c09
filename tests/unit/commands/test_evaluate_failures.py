"""In an evaluation every task counts, and a failed episode never raises a score."""

import asyncio
import itertools
import tracemalloc
from collections import Counter
from contextlib import AsyncExitStack
from typing import ClassVar

import pytest

import freewheel as fw
from freewheel.config.sections.rollout import SamplingSettings
from freewheel.controller.eval_runner import EvalRunner
from freewheel.engines.router import Router
from freewheel.monitoring.eval_scores import interval, score
from freewheel.records import Episode, Task
from freewheel.rollout.eval_episodes import is_down, play_all
from freewheel.rollout.runner import RolloutRunner
from freewheel.store.database import Database
from freewheel.store.ledger import Ledger

from support.chats import ScriptedEngine, call, eval_settings, make_renderer, make_task_source


def episodes_with(*rewards):
    """None is a time-out."""
    return [
        Episode(Task({"half": group % 2}), group, group=group, reward=reward)
        if reward is not None
        else Episode(Task({"half": group % 2}), group, group=group, error="too slow", exceeded="time")
        for group, reward in enumerate(rewards)
    ]


def test_time_outs_count_against_the_score():
    earlier = score(episodes_with(*[1.0] * 30, *[0.0] * 10), eval_settings()).metrics
    later = score(episodes_with(*[1.0] * 26, *[0.0] * 6, *[None] * 8), eval_settings(by=["half"]))
    assert earlier["reward"] == 0.75
    assert [later.metrics[key] for key in ("reward", "pass@1", "by/half/0/reward")] == [0.65] * 3
    assert (later.metrics["episodes"], later.metrics["failed"]) == (32, 8)
    assert "8 of 40 episodes of val got no reward, and count as 0" in later.failures


def test_scoring_keeps_only_a_few_bytes_for_each_task_that_scores_like_another():
    episodes = episodes_with(*[1.0, 0.0, 0.0, 0.0] * 1000)
    settings = eval_settings(by=["half"])
    tracemalloc.start()
    metrics = score(episodes, settings).metrics
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [metrics[key] for key in ("reward", "by/half/0/reward", "by/half/1/episodes")] == [0.25, 0.5, 2000]
    assert peak < 150 * len(episodes)


def test_a_failure_counts_as_the_worst_answer_where_rewards_are_negative():
    assert score(episodes_with(-1.0, -3.0, None), eval_settings()).metrics["reward"] == pytest.approx(-7 / 3)
    assert score(episodes_with(1.0, 1.0, 1.0, None), eval_settings(), lowest=-1.0).metrics["reward"] == 0.5


def test_a_failure_raises_no_part_of_the_reward():
    episodes = episodes_with(1.0, -1.0, None, None)
    for episode in episodes[:2]:
        episode.reward_parts = {"correct": episode.reward}
    metrics = score(episodes, eval_settings()).metrics
    assert metrics["reward"] == metrics["reward_parts/correct"] == -0.5


def test_the_user_is_told_when_no_episode_shows_what_a_wrong_answer_gets():
    assert "too high" in score(episodes_with(1.0, 1.0, None), eval_settings()).failures
    for wrong in (0.0, -1.0):
        assert "too high" not in score(episodes_with(1.0, wrong, None), eval_settings()).failures


def test_an_evaluation_that_mostly_fails_has_no_score():
    scores = score(episodes_with(*[1.0] * 4, *[None] * 36), eval_settings())
    assert scores.metrics == {"episodes": 4, "failed": 36} and "36 of 40" in scores.failures


def test_in_a_run_weights_that_mostly_time_out_get_a_low_score_once_an_episode_has_worked():
    ledger = Ledger(Database(":memory:"))
    runner = EvalRunner({}, ledger, patience=0)
    broken = episodes_with(*[None] * 40)
    assert "reward" not in runner.score(eval_settings(), broken).metrics
    slow = episodes_with(*[1.0] * 4, *[None] * 36)
    ledger.add_evaluated(slow, 10, "val")
    assert runner.score(eval_settings(), slow).metrics["reward"] == 0.1
    assert runner.score(eval_settings(), broken).metrics["reward"] == 0


def test_an_agent_that_mostly_runs_out_of_turns_has_a_low_score():
    episodes = episodes_with(1.0, None, None, None)
    for episode in episodes[1:]:
        episode.exceeded = "max_turns"
    assert score(episodes, eval_settings()).metrics["reward"] == 0.25


@pytest.mark.parametrize("count", [1, 7])
@pytest.mark.parametrize("reward", [0.0, 1.0, 0.5, 0.99, -2.0, 1000.0])
def test_equal_scores_never_give_an_interval_of_no_width(reward, count):
    low, high = interval([reward] * count)
    assert low <= reward <= high and high - low > 0.35 * (abs(reward) or 1)


class Quiz(fw.Env):
    """`look` is down for a task's first try if the task says so, and for everyone while `is_down`."""

    tries: ClassVar = Counter()
    is_down = False

    def reset(self, task):
        self.task = task
        self.tries[task.id] += 1
        return task.id

    @fw.tool(timeout=0.2)
    async def look(self, how: str = "quickly") -> str:
        """Look the answer up."""
        if self.is_down or (self.task.get("unlucky") and self.tries[self.task.id] == 1):
            raise ConnectionError("the service is down")
        await asyncio.sleep(60 if how == "slowly" else 0)
        return "yes"

    def reward(self, episode):
        return float(episode.final_text == "yes")


def test_a_failed_episode_is_played_again_with_the_same_replies(monkeypatch):
    tasks = [{"id": "healthy"}, {"id": "unlucky", "unlucky": True}, {"id": "slow"}]
    # A model that was asked again would answer the slow task at once.
    turns = [call("look"), "yes", call("look"), call("look", '{"how": "slowly"}'), "yes", "yes"]
    renderer = make_renderer()
    engine = ScriptedEngine(turns, renderer.end_of_turn)
    router = Router([engine])

    async def main():
        async with AsyncExitStack() as cleanup:
            runner = RolloutRunner(
                await make_task_source(Quiz, cleanup, tasks), renderer, 10**6, SamplingSettings()
            )
            episodes = await play_all(eval_settings(), runner, router, itertools.count(), 1)
            assert not await is_down(episodes[2:], episodes[:2], runner, router)
            monkeypatch.setattr(Quiz, "is_down", True)
            assert await is_down(episodes[2:], episodes[:2], runner, router)
            return episodes

    episodes = asyncio.run(main())
    assert [(episode.reward, episode.exceeded) for episode in episodes] == [
        (1, None),
        (1, None),
        (None, "time"),
    ]
    assert len(engine.prompts) == 5


def test_an_earlier_steps_episodes_show_that_one_tool_is_down(monkeypatch):
    renderer = make_renderer()
    turns = [call("look"), "yes", "yes", call("look"), "yes"]
    router = Router([ScriptedEngine(turns, renderer.end_of_turn)])
    ledger = Ledger(Database(":memory:"))
    ids = itertools.count()

    async def main():
        async with AsyncExitStack() as cleanup:
            task_source = await make_task_source(Quiz, cleanup, [{"id": "looks"}, {"id": "knows"}])
            runner = RolloutRunner(task_source, renderer, 10**6, SamplingSettings())
            ledger.add_evaluated(await play_all(eval_settings(), runner, router, ids, 1), 0, "val")
            monkeypatch.setattr(Quiz, "is_down", True)
            episodes = await play_all(eval_settings(), runner, router, ids, 1)
            assert [episode.reward for episode in episodes] == [None, 1]
            eval_runner = EvalRunner({"val": runner}, ledger, patience=0)
            return await eval_runner.wait_out_outage("val", episodes, router, 1)

    assert not asyncio.run(main())
