"""The limits and retries that the controller puts on an environment's tools."""

import asyncio
import random
from contextlib import AsyncExitStack
from itertools import pairwise

import pytest

import freewheel as fw

from support.chats import call, make_task_source, play
from support.task_sources import play_turns
from support.virtual_time import now, run_virtually


class AsyncOnly(fw.Env):
    """It starts no thread, so it can run in virtual time."""

    async def reset(self, task):
        return "Go."

    async def reward(self, episode):
        return 1


@pytest.mark.parametrize("seed", range(20))
def test_the_limits_on_concurrency_and_rate_hold_under_cancellation_and_time_outs(seed):
    rng = random.Random(seed)
    starts = []
    running = []
    concurrency = rng.randint(1, 6)
    rate = rng.choice([0.5, 5.0, 500.0])

    class Busy(AsyncOnly):
        @fw.tool
        async def work(self) -> None:
            starts.append((now(), len(running)))
            running.append(self)
            try:
                await asyncio.sleep(rng.choice([0, 0.3, 0.9, 0.9, 5]))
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
            playing = [asyncio.create_task(play_turns(task_source, [call("work")] * 3)) for _ in range(30)]
            for future in playing[::3]:
                asyncio.get_running_loop().call_later(rng.uniform(0, 3), future.cancel)
            await asyncio.wait(playing)
            return [future.result() for future in playing if not future.cancelled()]

    episodes = run_virtually(main())
    assert max(others for _, others in starts) < concurrency
    assert all(later - earlier >= 1 / rate - 1e-9 for (earlier, _), (later, _) in pairwise(starts))
    # Waiting for a slot is no part of the time-out, so most episodes get through.
    assert len(episodes) >= 20 and sum(episode.reward == 1 for episode in episodes) >= 5


@pytest.mark.parametrize(
    ("idempotent", "failures", "attempts", "reward"),
    [(True, 2, 3, 0.75), (True, 3, 3, None), (False, 1, 1, None)],
)
def test_only_a_tool_that_is_safe_to_repeat_is_retried_with_back_off(idempotent, failures, attempts, reward):
    times = []

    class Flaky(AsyncOnly):
        @fw.tool(idempotent=idempotent)
        async def fetch(self) -> str:
            times.append(now())
            self.add_reward(-0.25)
            if len(times) <= failures:
                raise ConnectionError
            return "page"

    async def main():
        async with AsyncExitStack() as cleanup:
            task_source = await make_task_source(Flaky, cleanup, tool_retry_wait=4.0)
            return await play_turns(task_source, [call("fetch")])

    episode = run_virtually(main())
    assert (len(times), episode.reward, episode.tool_calls[0].retries) == (attempts, reward, attempts - 1)
    assert episode.tool_calls[0].fault == (None if reward else "crash")
    assert all(2 * 2**n <= later - earlier <= 6 * 2**n for n, (earlier, later) in enumerate(pairwise(times)))


def test_a_long_result_keeps_both_its_ends():
    class Counter(AsyncOnly):
        @fw.tool
        async def count(self, to: int) -> str:
            return " ".join(map(str, range(to)))

    episode = play(Counter, [call("count", '{"to": 100}'), "Bye"], tool_max_output=10)
    assert episode.tool_calls[0].result == "0 1 2\n[279 characters cut]\n98 99"
