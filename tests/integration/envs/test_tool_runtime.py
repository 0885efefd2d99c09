"""Environments in real worker processes, and the limits that the controller puts on their tools."""

import asyncio
import random
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from itertools import pairwise

import psutil
import pytest

import freewheel as fw
from freewheel.config.loading import load_recipe
from freewheel.records import Episode
from freewheel.rollout.scripted import play_script, saying
from freewheel.rollout.task_source import TaskSources

from support.chats import call, make_task_source, play
from support.rough_envs import Rough
from support.runs import is_gone
from support.virtual_time import now, run_virtually


async def script(task_source, *turns):
    await play_script(task_source, episode := Episode(task_source.tasks[0]), saying(turns), scored=True)
    return episode


async def gone(*pids):
    async with asyncio.timeout(60):
        for pid in pids:
            with suppress(psutil.NoSuchProcess):
                while not is_gone(psutil.Process(pid)):
                    await asyncio.sleep(0.05)


@pytest.fixture
def in_workers(tmp_path):
    def run(scenario, **settings):
        async def main():
            async with AsyncExitStack() as cleanup:
                options = {"options": {"folder": str(tmp_path)}, "tool_workers": 2}
                return await scenario(await make_task_source(Rough, cleanup, **options | settings))

        result = asyncio.run(main())
        assert not psutil.Process().children(recursive=True)
        return result

    return run


def test_episodes_are_spread_over_workers_which_send_back_their_notes(in_workers, tmp_path):
    episodes = in_workers(
        lambda task_source: asyncio.gather(*(script(task_source, call("pid"), "Bye") for _ in range(4)))
    )
    pids = {int(each.tool_calls[0].result) for each in episodes}
    assert len(pids) == 2 and psutil.Process().pid not in pids
    assert {path.name for path in tmp_path.glob("left-*")} == {f"left-{pid}" for pid in pids}
    for each in episodes:
        assert (each.turn_rewards, each.touched, each.info) == ([0.5, 4], ["pid"], {"odd": "{1, 2}"})


def test_three_calls_that_spin_for_ever_are_ended_and_a_fourth_succeeds(in_workers, tmp_path):
    async def scenario(task_source):
        spun = await asyncio.gather(*(script(task_source, call("spin")) for _ in range(3)))
        pids = {int(pid) for path in tmp_path.glob("spinner-*") for pid in path.name.split("-")[1:]}
        assert len(pids) >= 5
        await gone(*pids)
        return spun, await script(task_source, call("pid"), "Bye")

    spun, fourth = in_workers(scenario, tool_timeout=1.0)
    assert all(each.reward is None and each.tool_calls[0].fault for each in spun)
    assert not any(each.tool_calls[0].retries for each in spun)
    assert "the tool spin took over 1 s" in [each.error for each in spun]
    assert fourth.reward == 4.5


def test_a_coroutine_that_times_out_costs_no_worker_unless_it_refuses_to_stop(in_workers, tmp_path):
    async def scenario(task_source):
        before, slow, after = [await script(task_source, call(name)) for name in ("pid", "linger", "pid")]
        assert "took over" in slow.error and before.tool_calls[0].result == after.tool_calls[0].result
        assert "took over" in (await script(task_source, call("stubborn"))).error
        await gone(int(before.tool_calls[0].result))

    in_workers(scenario, tool_timeout=1.0, tool_workers=1)


@pytest.mark.parametrize(("tool", "cause"), [("die", "killed or crashed"), ("block", "must never block")])
def test_a_lost_worker_fails_the_episode_at_fault_and_restarts_its_neighbours(
    in_workers, tmp_path, tool, cause
):
    async def scenario(task_source):
        others = asyncio.gather(
            *(script(task_source, call("wait", f'{{"name": "{n}"}}'), "Bye") for n in range(3))
        )
        while len(list(tmp_path.glob("waiter-*"))) < 3:
            await asyncio.sleep(0.01)
        return await script(task_source, call(tool)), await others

    culprit, others = in_workers(scenario, tool_timeout=1.0, tool_workers=1)
    assert culprit.reward is None and f"lost in the tool {tool}" in culprit.error and cause in culprit.error
    assert [(each.reward, each.restarts, len(each.tool_calls)) for each in others] == [(4, 1, 1)] * 3


def test_a_replacement_that_cannot_start_fails_episodes_until_it_can(in_workers, tmp_path):
    async def scenario(task_source):
        (tmp_path / "no-setup").touch()
        assert (await script(task_source, call("die"))).restarts == 0
        assert "the database is down" in (await script(task_source, "Bye")).error
        (tmp_path / "no-setup").unlink()
        assert (await script(task_source, "Bye")).reward == 2

    in_workers(scenario, tool_workers=1)


def test_a_replacement_whose_set_up_hangs_is_given_up_on(in_workers, tmp_path):
    async def scenario(task_source):
        task_source.host.pool._setup_seconds = 1
        (tmp_path / "slow-setup").touch()
        await script(task_source, call("die"))
        assert "`setup` took over 1 s" in (await script(task_source, "Bye")).error

    in_workers(scenario, tool_workers=1)


def test_a_cancelled_call_within_its_own_time_out_costs_no_worker(in_workers, tmp_path):
    async def scenario(task_source):
        first = await script(task_source, call("pid"))
        playing = asyncio.create_task(script(task_source, call("gated")))
        while not (tmp_path / "entered").exists():
            await asyncio.sleep(0.01)
        playing.cancel()
        await asyncio.sleep(1.5)
        (tmp_path / "gate").touch()
        assert (await script(task_source, call("gated"))).tool_calls[0].result == first.tool_calls[0].result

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
            task_source = replace(
                await (task_sources := TaskSources()).load(settings, with_tasks=False), tasks=[fw.Task({})]
            )
            await task_sources.start(cleanup, trial=False)
            (tmp_path / "pinned_points.py").write_text("POINTS = 200")
            assert (
                await TaskSources().load(settings, with_tasks=False)
            ).reward_version != task_source.reward_version
            (tmp_path / "edited.py").write_text("half an edit")
            await script(task_source, call("die"))
            return await script(task_source, "Bye")

    assert asyncio.run(main()).reward == 11


class Timed(fw.Env):
    async def reset(self, task):
        return "Go."

    async def reward(self, episode):
        return 1


@pytest.mark.parametrize("seed", range(20))
def test_the_limits_on_concurrency_and_rate_hold_under_cancellation_and_time_outs(seed):
    chance, starts, running = random.Random(seed), [], []
    concurrency, rate = chance.randint(1, 6), chance.choice([0.5, 5.0, 500.0])

    class Busy(Timed):
        @fw.tool
        async def work(self) -> None:
            starts.append((now(), len(running)))
            running.append(self)
            try:
                await asyncio.sleep(chance.choice([0, 0.3, 0.9, 0.9, 5]))
            finally:
                running.remove(self)

    async def main():
        async with AsyncExitStack() as cleanup:
            task_source = await make_task_source(
                Busy,
                cleanup,
                tool_concurrency=concurrency,
                tool_rate=rate,
                tool_timeout=1.0,
                episode_timeout=1e6,
            )
            playing = [asyncio.create_task(script(task_source, *[call("work")] * 3)) for _ in range(30)]
            for each in playing[::3]:
                asyncio.get_running_loop().call_later(chance.uniform(0, 3), each.cancel)
            await asyncio.wait(playing)
            return [each.result() for each in playing if not each.cancelled()]

    episodes = run_virtually(main())
    assert max(others for _, others in starts) < concurrency
    assert all(later - earlier >= 1 / rate - 1e-9 for (earlier, _), (later, _) in pairwise(starts))
    # Waiting for a place is no part of the time-out, so most episodes get through.
    assert len(episodes) >= 20 and sum(each.reward == 1 for each in episodes) >= 5


@pytest.mark.parametrize(
    ("idempotent", "failures", "attempts", "reward"),
    [(True, 2, 3, 0.75), (True, 3, 3, None), (False, 1, 1, None)],
)
def test_only_a_tool_that_is_safe_to_repeat_is_retried_with_back_off(idempotent, failures, attempts, reward):
    times = []

    class Flaky(Timed):
        @fw.tool(idempotent=idempotent)
        async def fetch(self) -> str:
            times.append(now())
            self.add_reward(-0.25)
            if len(times) <= failures:
                raise ConnectionError
            return "page"

    async def main():
        async with AsyncExitStack() as cleanup:
            return await script(await make_task_source(Flaky, cleanup, tool_retry_wait=4.0), call("fetch"))

    episode = run_virtually(main())
    assert (len(times), episode.reward, episode.tool_calls[0].retries) == (attempts, reward, attempts - 1)
    assert episode.tool_calls[0].fault == (None if reward else "crash")
    assert all(2 * 2**n <= later - earlier <= 6 * 2**n for n, (earlier, later) in enumerate(pairwise(times)))


class Counter(Timed):
    @fw.tool
    def count(self, to: int) -> str:
        return " ".join(map(str, range(to)))


def test_a_long_result_keeps_both_its_ends():
    episode = play(Counter, [call("count", '{"to": 100}'), "Bye"], tool_max_output=10)
    assert episode.tool_calls[0].result == "0 1 2\n[279 characters cut]\n98 99"
