"""In an evaluation every task counts, and a failed episode never raises a score."""

import asyncio
import itertools
import time
from collections import Counter
from contextlib import AsyncExitStack
from types import SimpleNamespace
from typing import ClassVar

import pytest

import freewheel as fw
from freewheel.chat.vocabulary import Vocabulary
from freewheel.config.sections.rollout import SamplingSettings
from freewheel.controller.eval_episodes import is_down, play_all
from freewheel.controller.eval_loop import EvalLoop
from freewheel.engines.router import Router
from freewheel.monitoring.eval_scores import interval, score
from freewheel.records import Episode, Task
from freewheel.rollout.runner import PromptTooLong, RolloutRunner
from freewheel.store.database import Database
from freewheel.store.ledger import Ledger

from support.chats import ScriptedEngine, call, eval_settings, make_renderer, make_task_source, play
from support.runs import RunFiles, freewheel, in_background, write_recipe
from support.waiting import eventually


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


def test_a_failure_counts_as_the_worst_answer_where_rewards_are_negative():
    assert score(episodes_with(-1.0, -3.0, None), eval_settings()).metrics["reward"] == pytest.approx(-7 / 3)
    assert score(episodes_with(1.0, 1.0, 1.0, None), eval_settings(), lowest=-1.0).metrics["reward"] == 0.5


def test_an_evaluation_that_mostly_fails_has_no_score():
    scores = score(episodes_with(*[1.0] * 4, *[None] * 36), eval_settings())
    assert scores.metrics == {"episodes": 4, "failed": 36} and "36 of 40" in scores.failures


def test_in_a_run_weights_that_mostly_time_out_get_a_low_score_once_an_episode_has_worked():
    loop = SimpleNamespace(_ledger=Ledger(Database(":memory:")))
    broken = episodes_with(*[None] * 40)
    assert "reward" not in EvalLoop._score(loop, eval_settings(), broken).metrics
    slow = episodes_with(*[1.0] * 4, *[None] * 36)
    loop._ledger.add_evaluated(slow, 10, "val")
    assert EvalLoop._score(loop, eval_settings(), slow).metrics["reward"] == 0.1
    assert EvalLoop._score(loop, eval_settings(), broken).metrics["reward"] == 0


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
    tasks = [{"id": "sound"}, {"id": "unlucky", "unlucky": True}, {"id": "slow"}]
    # A model that was asked again would answer the slow task at once.
    turns = [call("look"), "yes", call("look"), call("look", '{"how": "slowly"}'), "yes", "yes"]
    renderer = make_renderer()
    router = Router([engine := ScriptedEngine(turns, renderer.end_of_turn)])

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
    assert [(each.reward, each.exceeded) for each in episodes] == [(1, None), (1, None), (None, "time")]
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
            assert [each.reward for each in episodes] == [None, 1]
            recipe = SimpleNamespace(tools=SimpleNamespace(patience=0))
            loop = SimpleNamespace(_runners={"val": runner}, _recipe=recipe, _ledger=ledger, _jobs=[])
            return await EvalLoop._wait_out_outage(loop, "val", episodes, router, 1)

    assert not asyncio.run(main())


class Flood(fw.Env):
    def reset(self, task):
        return "word " * task["prompt"]

    def respond(self, text):
        return {
            "one": "word " * 2_000_000,
            "many": [{"role": "user", "content": "word " * 200}] * 10_000,
            "long": "word " * 6000,
        }[text]

    def reward(self, episode):
        return 0.5


@pytest.fixture
def longest_text(monkeypatch):
    sizes = [0]
    encode = Vocabulary.encode

    def measured(self, text, *args, **kwargs):
        sizes.append(len(text))
        return encode(self, text, *args, **kwargs)

    monkeypatch.setattr(Vocabulary, "encode", measured)
    return lambda: max(sizes)


@pytest.mark.parametrize(("max_turns", "ending"), [(8, "max_tokens"), (1, "max_turns")])
@pytest.mark.parametrize("kind", ["one", "many"])
def test_megabytes_from_respond_are_neither_tokenised_nor_stored(longest_text, kind, max_turns, ending):
    episode = play(Flood, [kind], task={"prompt": 1}, max_turns=max_turns, max_episode_tokens=32768)
    assert (episode.ending, episode.reward) == (ending, 0.5)
    assert longest_text() < 2000 and len(str(episode.messages)) < 25_000
    assert episode.messages[-1]["content"].endswith("characters cut]")


def test_a_prompt_of_megabytes_is_skipped_without_being_tokenised(longest_text):
    with pytest.raises(PromptTooLong):
        play(Flood, [], task={"prompt": 2_000_000})
    assert longest_text() < 2000


def test_a_long_response_that_fits_is_left_whole():
    episode = play(Flood, ["long", "long"], task={"prompt": 1}, max_turns=2, max_episode_tokens=32768)
    assert episode.turns == 2 and episode.messages[2]["content"] == "word " * 6000


ENVS = """
import asyncio
from pathlib import Path

import freewheel as fw


class Base(fw.Env):
    @classmethod
    def tasks(cls, split, options):
        return [{"id": f"{split}-{number}", "number": number} for number in range(40)]

    async def reset(self, task):
        return "Go."


class MostlyFails(Base):
    def reward(self, episode):
        return 1 / (episode.task["number"] < 4)


class Hangs(Base):
    '''A random model starts about one reply in six with such a character.'''

    async def reward(self, episode):
        await asyncio.sleep(60 if "0" <= episode.final_text[:1] <= "Z" else 0)
        return 1.0


class GoesDown(Base):
    async def reward(self, episode):
        if episode.task.id.startswith("val") and Path(self.options["down"]).exists():
            Path(self.options["down"]).with_suffix(".met").touch()
            raise ConnectionError("the service is down")
        while episode.task.id.startswith("train") and not Path(self.options["go"]).exists():
            await asyncio.sleep(0.02)
        return float(episode.task["number"] % 2)
"""


def recipe_with(folder, env, source=None, **sections):
    (folder / "envs.py").write_text(ENVS)
    source = {"env": f"envs.py:{env}"} | (source or {})
    return write_recipe(folder, source=source, check={"enabled": False}, **sections)


def test_eval_exits_1_when_most_episodes_fail(tmp_path):
    done = freewheel("eval", recipe_with(tmp_path, "MostlyFails", eval=[{}]), status=1)
    assert "36 of 40 episodes of val failed" in done.stderr and "mean reward" not in done.stdout


@pytest.mark.long
def test_the_policy_unlearns_a_reply_that_outlasts_the_time_out(tmp_path):
    sections = {
        "run": {"steps": 40},
        "trainer": {"batch_size": 32, "lr": 1e-2},
        "rollout": {"max_turn_tokens": 1},
    }
    freewheel(
        "train", recipe_with(tmp_path, "Hangs", {"episode_timeout": 3.0}, **sections), "checkpoint.keep=9"
    )
    run = RunFiles(tmp_path / "run")
    run.assert_counts_add_up()
    hung = [each["error"] is not None for each in run.episodes()]
    assert sum(hung[:128]) / 128 > 0.08 and sum(hung[-256:]) / 256 <= 0.02
    assert {(each["reward"], each["ending"]) for each in run.episodes(state="trained") if each["error"]} == {
        (0.0, "timeout")
    }
    run.assert_replay_is_exact(0)


@pytest.mark.long
def test_an_evaluation_waits_for_an_outage_to_end(tmp_path):
    down, go = tmp_path / "down", tmp_path / "go"
    source = {"options": {"down": str(down), "go": str(go)}}
    run = RunFiles(tmp_path / "run")
    with in_background(recipe_with(tmp_path, "GoesDown", source, eval=[{}], run={"steps": 1})) as process:
        eventually(lambda: run.evaluations)
        down.touch()
        go.touch()
        eventually(down.with_suffix(".met").exists)
        time.sleep(5)
        down.unlink()
        assert process.wait(120) == 0
    assert [(row["eval/val/reward"], row["eval/val/failed"]) for row in run.evaluations] == [(0.5, 0)] * 2
