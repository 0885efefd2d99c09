"""An environment's code awaits the controller, from a worker and from the controller's own process."""

import asyncio
import random

import pytest

import freewheel as fw
from freewheel.config.sections.rollout import PlaySettings
from freewheel.envs.runtime.faults import EnvFault
from freewheel.envs.runtime.host import EnvHost
from freewheel.errors import RunError
from freewheel.records import ToolCall

from support.querying import Double, Querying
from support.waiting import until


def with_host(work, workers, timeout=60.0, concurrency=1):
    settings = PlaySettings(
        name="querying",
        env="support.querying:Querying",
        split="train",
        max_turns=9,
        max_turn_tokens=9,
        max_episode_tokens=9,
        episode_timeout=100.0,
        tool_timeout=timeout,
        tool_workers=workers,
        tool_concurrency=concurrency,
        tool_max_output=1000,
        tool_retries=0,
        tool_retry_wait=0.0,
    )

    async def main():
        async with EnvHost(Querying, settings).running() as host:
            await work(host)

    asyncio.run(main())


class Doubler:
    """Never answers 0, and answers 1 only once 0 is asked for, if `holds` says so."""

    def __init__(self, holds=False):
        self.holds = holds
        self.states = []

    async def __call__(self, query):
        if query.value == 0:
            self.states.append("asked")
            try:
                await asyncio.Event().wait()
            finally:
                self.states.append("cancelled")
        if self.holds and query.value == 1:
            await until(lambda: self.states)
        return 2 * query.value


async def call(host, handler, name, **arguments):
    return await play_call(host, handler, ToolCall(name, arguments))


async def play_call(host, handler, tool_call):
    async def work(session):
        session.queries.handle(Double, handler)
        await session.reset(fw.Episode(fw.Task({})))
        return await session.call_tool(tool_call)

    return await host.play(work, 100)


@pytest.mark.parametrize("workers", [0, 1])
def test_queries_are_answered_nested_and_cancelled(workers):
    async def work(host):
        episode = fw.Episode(fw.Task({"value": 4}))

        async def in_hooks(session):
            session.queries.handle(Double, Doubler())
            return await session.reset(episode)

        assert (await host.play(in_hooks, 100))[0]["content"] == "8"
        assert episode.info == {"closed": 100}

        async def by_another_episode(query):  # which needs the only slot
            return int(await call(host, Doubler(), "plain", value=query.value))

        assert await call(host, by_another_episode, "several", values=[1, 2, 3]) == "[2, 4, 6]"

        doubler = Doubler(holds=True)
        assert await call(host, doubler, "withdraw") == "2"
        assert doubler.states == ["asked", "cancelled"]

        for name, arguments in (("several", {"values": [0]}), ("plain", {"value": 0})):
            doubler = Doubler()
            playing = asyncio.create_task(call(host, doubler, name, **arguments))
            await until(lambda doubler=doubler: doubler.states)
            playing.cancel()
            await asyncio.wait([playing])
            assert doubler.states == ["asked", "cancelled"]

        if workers:
            doubler = Doubler(holds=True)
            with pytest.raises(EnvFault, match="its worker was lost in the tool crash"):
                await call(host, doubler, "crash")
            assert doubler.states == ["asked", "cancelled"]

    with_host(work, workers)


def test_only_the_wait_is_left_out_of_a_tools_time():
    async def slowly(query):
        await asyncio.sleep(0 if query.value == 50 else 0.6)
        return 7

    async def work(host):
        tool_call = ToolCall("several", {"values": [1]})
        assert await play_call(host, slowly, tool_call) == "[7]"
        assert tool_call.seconds < 0.6
        with pytest.raises(EnvFault, match=r"took over 0\.3 s"):
            await call(host, Doubler(), "then_hang")

    with_host(work, 0, timeout=0.3)


def test_an_environment_can_catch_a_refusal_but_not_a_failure_of_the_controller():
    def raising(error):
        async def handler(query):
            if query.value == 50:
                return 0
            raise error

        return handler

    async def work(host):
        assert await call(host, raising(fw.Unscored("down")), "swallow") == "Unscored: down"
        with pytest.raises(EnvFault, match=r"^no such model$"):
            await call(host, raising(EnvFault("no such model")), "plain", value=1)
        with pytest.raises(RunError, match="no engine"):
            await call(host, raising(RunError("no engine")), "swallow")

    with_host(work, 0)


@pytest.mark.parametrize("seed", range(5))
def test_no_slot_is_lost_or_gained_whenever_episodes_are_cancelled(seed):
    rng = random.Random(seed)

    async def pass_turns(count):
        for _ in range(rng.randrange(count)):
            await asyncio.sleep(0)

    async def handler(query):
        await pass_turns(20)
        return query.value

    async def work(host):
        tasks = [asyncio.create_task(call(host, handler, "several", values=[1, 2, 3])) for _ in range(30)]
        for task in rng.sample(tasks, 15):
            await pass_turns(12)
            task.cancel()
        await asyncio.wait(tasks)
        assert {task.result() for task in tasks if not task.cancelled()} == {"[1, 2, 3]"}
        assert host.throttle.slots._value == 2

    with_host(work, 0, concurrency=2)
