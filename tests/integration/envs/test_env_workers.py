"""Environments in real worker processes, which may hang or crash."""

import asyncio
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial

import psutil
import pytest

import freewheel as fw
from freewheel.config.loading import load_recipe
from freewheel.rollout.task_source import TaskSources

from support.chats import call, decode, make_task_source, play
from support.faulty_envs import FaultyTools
from support.runs import is_gone
from support.task_sources import play_turns
from support.task_tools import Doors
from support.waiting import until


async def wait_until_gone(*pids):
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            await until(partial(is_gone, psutil.Process(pid)))


@pytest.fixture
def in_workers(tmp_path):
    def run(scenario, **settings):
        async def main():
            async with AsyncExitStack() as cleanup:
                options = {"options": {"folder": str(tmp_path)}, "tool_workers": 2}
                return await scenario(await make_task_source(FaultyTools, cleanup, **options | settings))

        result = asyncio.run(main())
        assert not psutil.Process().children(recursive=True)
        return result

    return run


def test_episodes_are_spread_over_workers_which_send_back_their_notes(in_workers, tmp_path):
    episodes = in_workers(
        lambda task_source: asyncio.gather(*(play_turns(task_source, [call("pid"), "Bye"]) for _ in range(4)))
    )
    pids = {int(episode.tool_calls[0].result) for episode in episodes}
    assert len(pids) == 2 and psutil.Process().pid not in pids
    assert {path.name for path in tmp_path.glob("left-*")} == {f"left-{pid}" for pid in pids}
    for episode in episodes:
        assert (episode.turn_rewards, episode.touched, episode.info) == ([0.5, 4], ["pid"], {"odd": "{1, 2}"})


def test_three_calls_that_spin_for_ever_are_ended_and_a_fourth_succeeds(in_workers, tmp_path):
    async def scenario(task_source):
        spun = await asyncio.gather(*(play_turns(task_source, [call("spin")]) for _ in range(3)))
        pids = {int(pid) for path in tmp_path.glob("spinner-*") for pid in path.name.split("-")[1:]}
        assert len(pids) >= 5
        await wait_until_gone(*pids)
        return spun, await play_turns(task_source, [call("pid"), "Bye"])

    spun, fourth = in_workers(scenario, tool_timeout=1.0)
    assert all(episode.reward is None and episode.tool_calls[0].fault for episode in spun)
    assert not any(episode.tool_calls[0].retries for episode in spun)
    assert "the tool spin took over 1 s" in [episode.error for episode in spun]
    assert fourth.reward == 4.5


def test_a_coroutine_that_times_out_costs_no_worker_unless_it_refuses_to_stop(in_workers, tmp_path):
    async def scenario(task_source):
        before = await play_turns(task_source, [call("pid")])
        slow = await play_turns(task_source, [call("linger")])
        after = await play_turns(task_source, [call("pid")])
        assert "took over" in slow.error and before.tool_calls[0].result == after.tool_calls[0].result
        assert "took over" in (await play_turns(task_source, [call("stubborn")])).error
        await wait_until_gone(int(before.tool_calls[0].result))

    in_workers(scenario, tool_timeout=1.0, tool_workers=1)


@pytest.mark.parametrize(("tool", "cause"), [("die", "killed or crashed"), ("block", "must never block")])
def test_a_lost_worker_fails_the_episode_at_fault_and_restarts_its_neighbours(
    in_workers, tmp_path, tool, cause
):
    async def scenario(task_source):
        others = asyncio.gather(
            *(play_turns(task_source, [call("wait", f'{{"name": "{n}"}}'), "Bye"]) for n in range(3))
        )
        await until(lambda: len(list(tmp_path.glob("waiter-*"))) >= 3)
        return await play_turns(task_source, [call(tool)]), await others

    culprit, others = in_workers(scenario, tool_timeout=1.0, tool_workers=1)
    assert culprit.reward is None and f"lost in the tool {tool}" in culprit.error and cause in culprit.error
    outcomes = [(episode.reward, episode.restarts, len(episode.tool_calls)) for episode in others]
    assert outcomes == [(4, 1, 1)] * 3


def test_each_lost_worker_is_reported_once_with_its_cause(in_workers):
    causes = []

    async def scenario(task_source):
        task_source.host.add_loss_listener(causes.append)
        await play_turns(task_source, [call("die")])
        await until(lambda: causes)
        assert (await play_turns(task_source, ["Bye"])).reward == 2

    in_workers(scenario, tool_workers=1)
    (cause,) = causes  # the replacement was stopped, which is no loss
    assert "killed or crashed" in cause


def test_a_replacement_that_cannot_start_fails_episodes_until_it_can(in_workers, tmp_path):
    async def scenario(task_source):
        (tmp_path / "no-setup").touch()
        assert (await play_turns(task_source, [call("die")])).restarts == 0
        assert "the database is down" in (await play_turns(task_source, ["Bye"])).error
        (tmp_path / "no-setup").unlink()
        assert (await play_turns(task_source, ["Bye"])).reward == 2

    in_workers(scenario, tool_workers=1)


def test_a_replacement_whose_set_up_hangs_is_given_up_on(in_workers, tmp_path):
    async def scenario(task_source):
        task_source.host.pool._setup_seconds = 1
        (tmp_path / "slow-setup").touch()
        await play_turns(task_source, [call("die")])
        assert "`setup` took over 1 s" in (await play_turns(task_source, ["Bye"])).error

    in_workers(scenario, tool_workers=1)


def test_a_cancelled_call_within_its_own_time_out_costs_no_worker(in_workers, tmp_path):
    async def scenario(task_source):
        first = await play_turns(task_source, [call("pid")])
        playing = asyncio.create_task(play_turns(task_source, [call("gated")]))
        await until((tmp_path / "entered").exists)
        playing.cancel()
        await asyncio.sleep(1.5)  # the simulated call: thrice the source's time-out, and within its own
        (tmp_path / "gate").touch()
        last = await play_turns(task_source, [call("gated")])
        assert last.tool_calls[0].result == first.tool_calls[0].result

    in_workers(scenario, tool_timeout=0.5, tool_workers=1)


def test_a_new_worker_runs_the_code_that_the_run_began_with(tmp_path):
    code = "import os, freewheel as fw\nfrom pinned_points import POINTS\nclass Edited(fw.Env):\n"
    code += "  def reset(self, task): return 'Hi'\n  def reward(self, episode): return POINTS + 10\n"
    (tmp_path / "edited.py").write_text(code + "  @fw.tool\n  def die(self) -> None: os._exit(1)\n")
    (tmp_path / "pinned_points.py").write_text("POINTS = 1")
    settings = load_recipe(
        "calculator", {"source.0.env": f"{tmp_path}/edited.py:Edited", "tools.workers": 1}
    ).source[0]

    async def main():
        async with AsyncExitStack() as cleanup:
            task_sources = TaskSources()
            task_source = replace(await task_sources.load(settings, with_tasks=False), tasks=[fw.Task({})])
            await task_sources.start(cleanup, trial=False)
            (tmp_path / "pinned_points.py").write_text("POINTS = 200")
            edited = await TaskSources().load(settings, with_tasks=False)
            assert edited.reward_version != task_source.reward_version
            (tmp_path / "edited.py").write_text("half an edit")
            await play_turns(task_source, [call("die")])
            return await play_turns(task_source, ["Bye"])

    assert asyncio.run(main()).reward == 11


@pytest.mark.parametrize("workers", [0, 1])
def test_a_tool_is_offered_from_the_turn_after_it_is_added(workers):
    opening = call("open_red", '{"key": "brass"}')
    turns = [opening + call("enter"), opening + call("enter", '{"steps": "2"}'), "In."]
    episode = play(Doors, turns, task={"door": "open_red"}, tool_workers=workers)
    first, second, third = map(decode, episode.prompts)
    assert '"name": "open_red"' in first and "Walk in." not in first
    assert "Walk in." in second and third.startswith(second) and len(episode.traces) == 2
    assert [tool_call.valid for tool_call in episode.tool_calls] == [True, False, True, True]
    assert "The tools are: open_red, open_red_back." in episode.tool_calls[1].result
    assert (episode.tool_calls[3].result, episode.reward) == ("2 steps", 1.0)
    added = [(tool.name, tool.turn) for tool in episode.added_tools]
    assert added == [("open_red", 0), ("open_red_back", 0), ("enter", 1)]
