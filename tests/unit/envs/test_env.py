"""`fw.Env`'s hooks and tools, played in this process with an engine that says what it is told."""

import asyncio
import enum
import sqlite3
import sys
import threading
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Literal

import pytest

import freewheel as fw
from freewheel.config.loading import load_recipe
from freewheel.envs.tools import find_tools
from freewheel.rollout.demonstrations import demonstrate_all
from freewheel.rollout.runner import PromptTooLong
from freewheel.rollout.tasks import load_tasks

from support.chats import call, decode, encode, make_task_source, play, play_async
from support.waiting import until


class Unit(enum.Enum):
    kg = "kg"


class Shop(fw.Env):
    """Has a plain tool and an `async` one. Each test overrides the hook that it is about."""

    def reset(self, task):
        return task["question"]

    @fw.tool
    def price(self, item: str, count: int = 1, size: Literal["S", "L"] = "S") -> float:
        """Look up a price.

        Args:
            item: What to buy.
        """
        if item == "moon":
            raise fw.ToolError("not for sale")
        return 2.5 * count

    @fw.tool(name="finish")
    async def leave(self, unit: Unit | None = None) -> dict:
        """Leave the shop."""
        self.finish()
        return {"unit": unit}

    def reward(self, episode):
        return 1.0


PRICE = call("price", '{"item": "tea"}')


def test_a_schema_comes_from_the_hints_and_the_docstring():
    tools = find_tools(Shop)
    assert list(tools) == ["price", "finish"]
    assert tools["price"].schema["function"] == {
        "name": "price",
        "description": "Look up a price.",
        "parameters": {
            "type": "object",
            "properties": {
                "item": {"type": "string", "description": "What to buy."},
                "count": {"type": "integer", "default": 1},
                "size": {"type": "string", "enum": ["S", "L"], "default": "S"},
            },
            "required": ["item"],
        },
    }


@pytest.mark.parametrize(
    ("turn", "result", "valid"),
    [
        (call("price", '{"item": "tea", "count": "2"}'), "5.0", True),
        (call("price", '{"item": "moon"}'), "Error: not for sale", True),
        (call("price"), "item: Field required", False),
        (call("price", '{"item": "tea", "colour": 1}'), "colour: Extra inputs", False),
        (call("reward"), "no such tool. The tools are: price, finish", False),
    ],
)
def test_results_and_the_models_mistakes_go_back_as_text(turn, result, valid):
    episode = play(Shop, [turn, "Bye"])
    assert result in decode(episode.prompts[1])
    assert (episode.tool_calls[0].valid, episode.reward, episode.turns) == (valid, 1.0, 2)
    assert [message["role"] for message in episode.messages] == ["user", "assistant", "tool", "assistant"]


def test_finish_ends_the_episode_after_the_current_call():
    episode = play(Shop, [PRICE + call("finish", '{"unit": "kg"}') + PRICE])
    assert [tool_call.result for tool_call in episode.tool_calls] == ["2.5", '{"unit": "kg"}']
    assert episode.ending == "finished"
    assert episode.messages[2]["tool_call_id"] == episode.messages[1]["tool_calls"][0]["id"]


def test_an_environments_rules_can_end_it_on_an_invalid_turn():
    class Strict(Shop):
        ends_without_valid_call = True

    episode = play(Strict, [call("nothing") + PRICE, '<tool_call>{"a":'])
    assert (episode.turns, episode.ending, episode.reward) == (2, "answered", 1.0)


def test_limits_on_turns_and_on_a_turns_tokens():
    episode = play(Shop, [PRICE] * 5, max_turns=3)
    assert (episode.ending, episode.reward) == ("max_turns", 1.0)
    assert episode.turns == len(episode.tool_calls) == 3
    episode = play(Shop, ["Hello there"], max_turn_tokens=5)
    assert (episode.ending, episode.final_text, episode.reward) == ("max_tokens", "Hello", 1.0)


class Wordy(fw.Env):
    """Answers every turn at length."""

    def reset(self, task):
        return task["question"]

    def respond(self, text):
        return "x" * 100

    def reward(self, episode):
        return 0.5


def test_a_context_of_64_skips_a_long_prompt_and_truncates_at_a_long_observation():
    overhead = len(play(Wordy, ["Hi"], "llama3", max_turns=1, task={"question": ""}).prompts[0])
    with pytest.raises(PromptTooLong):
        play(Wordy, [], "llama3", context=64, task={"question": "x" * (65 - overhead)})
    episode = play(Wordy, ["Hi"], "llama3", context=64)
    (trace,) = episode.traces
    assert (episode.ending, episode.reward, trace.action_tokens) == ("max_tokens", 0.5, 3)
    assert list(trace.tokens[-3:]) == encode("Hi<|eot_id|>")
    assert len(play(Wordy, ["y" * 99], "llama3", max_episode_tokens=64).traces[0]) == 64


def test_rewards_are_credited_to_turns_and_weighted_by_part():
    class Parts(Shop):
        def price(self, item: str, count: int = 1, size: str = "S") -> float:
            self.add_reward(0.25, "asked")
            self.touch("prices.csv")
            self.info["item"] = item
            return 1

        async def reward(self, episode):
            return {"correct": episode.final_text == "1", "length": len(episode.messages)}

    episode = play(Parts, [PRICE, PRICE, "1"], reward={"weights": {"asked": 2.0, "length": 0.0}})
    assert (episode.turn_rewards, episode.reward) == ([0.5, 0.5, 1.0], 2.0)
    assert episode.reward_parts == {"asked": 0.5, "correct": 1.0, "length": 6.0}
    assert (episode.info, episode.touched) == ({"item": "tea"}, ["prices.csv"] * 2)


def test_the_reward_and_the_audit_get_the_conversation_and_not_its_tokens():
    class Counting(Shop):
        def reward(self, episode):
            return {"messages": len(episode.messages), "traces": len(episode.traces)}

        def audit(self, episode):
            return len(episode.messages) + len(episode.traces)

    episode = play(Counting, [PRICE, "1"], audit_share=1.0)
    assert (episode.reward_parts, episode.audit) == ({"messages": 4, "traces": 0}, 4)
    assert len(episode.traces) == 1


def test_a_reward_can_still_count_the_sampled_tokens():
    class Terse(Shop):
        def reward(self, episode):
            return -episode.action_tokens

    episode = play(Terse, ["Hi"])
    assert (episode.reward, episode.action_tokens) == (-3, 3)


async def awaits_something_cancelled(self, episode):
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


def raises(error):
    def hook(self, *_, **__):
        raise error

    return hook


@pytest.mark.parametrize(
    ("hook", "method", "message"),
    [
        ("reset", raises(KeyError("q")), r"raised KeyError: 'q' (" + __file__),
        ("reset", lambda self, task: None, "reset returned something wrong"),
        ("respond", lambda self, text: [{"content": "hm"}], "needs a 'role'"),
        ("reward", lambda self, episode: None, "no finite number"),
        ("reward", lambda self, episode: {"part": float("nan")}, "no finite number"),
        ("reward", raises(fw.Unscored("the judge is down")), "unscored: the judge is down"),
        ("reward", lambda self, episode: [1.0], "no finite number"),
        ("reward", 0.0, "self.reward hides the method"),
        ("reward", awaits_something_cancelled, "CancelledError"),
        ("reward", raises(StopIteration()), "StopIteration"),
        ("reward", lambda self, episode: sys.exit(3), "SystemExit"),
    ],
)
def test_a_fault_fails_the_episode_and_is_never_a_reward_of_zero(hook, method, message):
    closed = []
    env = type("Faulty", (Shop,), {hook: method, "close": lambda self: closed.append(1)})
    episode = play(env, [PRICE, "Done"])
    assert episode.reward is None and message in episode.error
    assert closed == [1]


def test_a_tool_that_raises_or_hangs_fails_the_episode_and_close_still_runs():
    release = threading.Event()
    closed = []

    class Stuck(Shop):
        @fw.tool(timeout=0.05)
        def hang(self) -> None:
            release.wait()

        @fw.tool
        async def crash(self) -> None:
            raise TimeoutError("upstream")

        def close(self):
            closed.append(1)

    assert play(Stuck, [call("hang")]).error == "the tool hang took over 0.05 s"
    assert "the tool crash raised TimeoutError: upstream" in play(Stuck, [call("crash")]).error
    assert closed == [1, 1]
    release.set()


def test_close_runs_on_cancellation_and_after_the_episodes_timeout():
    started = []
    closed = []

    class Slow(Shop):
        async def reset(self, task):
            started.append(1)
            await asyncio.Event().wait()

        async def close(self):
            await asyncio.sleep(0)
            closed.append(1)

    async def cancel_it():
        playing = asyncio.create_task(play_async(Slow, []))
        await until(lambda: started)
        playing.cancel()
        await asyncio.wait([playing])
        return playing.cancelled()

    assert asyncio.run(cancel_it())
    assert "episode_timeout" in play(Slow, [], episode_timeout=0.01).error
    assert closed == [1, 1]


def test_close_waits_for_a_cancelled_call_that_is_still_opening_something():
    entered = threading.Event()
    cancelled = threading.Event()
    log = []

    class Sandbox(Shop):
        def reset(self, task):
            entered.set()
            cancelled.wait()
            log.append(("opened", threading.get_ident()))

        def close(self):
            log.append(("closed", threading.get_ident()))

    async def cancel_it():
        playing = asyncio.create_task(play_async(Sandbox, []))
        await asyncio.to_thread(entered.wait)
        playing.cancel()
        await asyncio.wait([playing], timeout=0.1)
        cancelled.set()
        await asyncio.wait([playing])

    asyncio.run(cancel_it())
    assert log == [("opened", log[0][1]), ("closed", log[0][1])]


def test_tasks_may_come_from_an_endless_asynchronous_generator():
    async def tasks(cls, split, options):
        while True:
            yield {"split": split}

    settings = load_recipe("vault-ppo").eval[0]
    env = type("Stream", (Shop,), {"tasks": classmethod(tasks)})
    assert asyncio.run(load_tasks(settings, env, limit=2)) == [{"split": "val"}] * 2


def test_blocking_methods_hold_up_no_other_episode_and_keep_their_thread():
    everyone = threading.Barrier(50)

    class Blocking(Shop):
        def reset(self, task):
            self.db = sqlite3.connect(":memory:")
            everyone.wait(30)
            return "Hi"

        def reward(self, episode):
            return self.db.execute("SELECT 7").fetchone()[0]

    async def play_many():
        return await asyncio.gather(*(play_async(Blocking, ["Done"]) for _ in range(50)))

    assert [episode.reward for episode in asyncio.run(play_many())] == [7] * 50


@pytest.mark.parametrize("style", ["generator", "manager", "async manager"])
def test_setup_yields_what_episodes_share(style):
    log = []

    def plain(cls, options):
        yield options["base"] + 1
        log.append("left")

    async def awaited(cls, options):
        yield options["base"] + 1
        log.append("left")

    setup = {
        "generator": plain,
        "manager": contextmanager(plain),
        "async manager": asynccontextmanager(awaited),
    }
    members = {
        "setup": classmethod(setup[style]),
        "reward": lambda self, _: self.shared + self.options["base"],
    }
    assert play(type("Sharing", (Shop,), members), ["Done"], options={"base": 3}).reward == 7
    assert log == ["left"]


def test_an_episode_cannot_change_the_task_that_its_siblings_see():
    class Meddler(Shop):
        def reset(self, task):
            return task["cards"].pop()

    assert play(Meddler, ["Done"], task={"cards": ["ace"]}).task["cards"] == ["ace"]


def test_a_task_has_the_rows_id_or_a_hash_of_its_content():
    assert fw.Task({"id": 7, "q": 1}).id == "7"
    assert fw.Task({"a": 1, "b": 2}).id == fw.Task({"b": 2, "a": 1}).id != fw.Task({"a": 1, "b": 3}).id


@pytest.mark.parametrize("awaited", [False, True])
def test_a_demonstration_is_sent_each_result(awaited):
    calls = ["Let me see.", *({"name": "price", "arguments": {"item": "tea", "count": n}} for n in (1, 2))]

    def plain(self, task):
        results = yield calls
        yield " or ".join(results)

    async def asynchronous(self, task):
        results = yield calls
        yield " or ".join(results)

    async def collect():
        async with AsyncExitStack() as cleanup:
            env = type("Teacher", (Shop,), {"demonstrate": asynchronous if awaited else plain})
            return await demonstrate_all(await make_task_source(env, cleanup), 2)

    first, second = asyncio.run(collect())
    contents = [message["content"] for message in first.messages]
    assert contents == ["Hello", "Let me see.", "2.5", "5.0", "2.5 or 5.0"]
    assert first == second
