"""Agents on the official client, over real HTTP, against an engine that says what it is told."""

import asyncio
import json
import random
import subprocess
import sys
from contextlib import AsyncExitStack, suppress
from urllib.parse import urlsplit

import httpx2
import openai
import psutil
import pytest

from freewheel.chat.renderer import Renderer
from freewheel.config.inheritance import inherited_limits
from freewheel.config.sections.rollout import SamplingSettings, SourceSettings
from freewheel.engines.router import Router
from freewheel.envs.agent import command_agent, function_agent
from freewheel.envs.agent_command import run_command
from freewheel.envs.runtime.host import EnvHost
from freewheel.gateway.endpoint import Endpoint
from freewheel.gateway.openai_chat import ChatRequest, RequestError, RequestParser
from freewheel.gateway.server import MAX_REQUEST_BYTES
from freewheel.records import Episode, Task
from freewheel.rollout.runner import PromptTooLong, RolloutRunner
from freewheel.rollout.task_source import TaskSource

from support.chats import ScriptedEngine, call, decode, encode, make_renderer
from support.runs import is_gone
from support.waiting import eventually

CLIENT = openai.AsyncOpenAI(api_key="unset", max_retries=0)
TOOLS = [
    {
        "type": "function",
        "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}},
    }
]
ADD = call("add", '{"a":1,   "b": 2}')
HELLO = [{"role": "user", "content": "Hello"}]


class Engine(ScriptedEngine):
    """It holds each request until `gate` is open."""

    def __init__(self, turns, end_of_turn):
        super().__init__(turns, end_of_turn)
        self.gate, self.asked, self.requests = asyncio.Event(), asyncio.Event(), []
        self.gate.set()

    async def generate(self, request):
        self.requests.append(request)
        self.asked.set()
        await self.gate.wait()
        return await super().generate(request)


class Chat:
    """What a test's agent is given."""

    def __init__(self, endpoint, engine, http):
        self.endpoint, self.engine = endpoint, engine
        self.client = CLIENT.with_options(
            base_url=endpoint.base_url, api_key=endpoint.api_key, http_client=http
        )

    async def create(self, messages=HELLO, **options):
        return await self.client.chat.completions.create(model="any", messages=messages, **options)

    async def say(self, messages=HELLO, **options):
        return (await self.create(messages, **options)).choices[0].message

    async def refusal(self, asking):
        with pytest.raises(openai.APIStatusError) as caught:
            await asking
        return caught.value.status_code, caught.value.code

    async def open_socket(self, headers):
        url = urlsplit(self.endpoint.base_url)
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        head = f"POST /v1/chat/completions HTTP/1.1\r\nAuthorization: Bearer {self.endpoint.api_key}\r\n"
        writer.write(f"{head}Host: x\r\n{headers}\r\n\r\n".encode())
        return reader, writer


def play_all(agents, turns, template="qwen2_5", command=None, **settings):
    """An episode for each agent, all on one gateway. A failed assertion in an agent is its `error`."""
    renderer = make_renderer(template)
    engine = Engine(turns, renderer.end_of_turn)

    async def run(task, endpoint):
        async with httpx2.AsyncClient(verify=False) as http:
            reward = await agents[task["agent"]](Chat(endpoint, engine, http))
        return 1.0 if reward is None else reward

    async def main():
        limits = {"max_turns": 8, "max_turn_tokens": 200, "max_episode_tokens": 3000, "tool_workers": 0}
        source = SourceSettings(
            name="test",
            agent="any:run",
            **inherited_limits({}) | limits | {"episode_timeout": 60.0} | settings,
        )
        async with AsyncExitStack() as cleanup:
            agent = command_agent(*command) if command else function_agent(run)
            host = await cleanup.enter_async_context(EnvHost(agent, source).running())
            runner = RolloutRunner(
                TaskSource(source, host, []), renderer, 10**6, SamplingSettings(temperature=0.8)
            )
            episodes = [Episode(Task({"agent": number}), number) for number in range(len(agents))]
            await asyncio.gather(*(runner.play(each, Router([engine])) for each in episodes))
            return episodes

    episodes = asyncio.run(main())
    for each in episodes:
        each.engine = engine
    return episodes


def play(agent, turns, *arguments, **settings):
    (episode,) = play_all([agent], turns, *arguments, **settings)
    assert episode.error is None, episode.error
    return episode


def actions(trace):
    return decode(token for token, acted in zip(trace.tokens, trace.action_mask, strict=True) if acted)


def test_a_request_that_goes_on_reuses_the_sampled_tokens_although_the_client_rewrote_the_call():
    async def agent(chat):
        response = await chat.create(tools=TOOLS, temperature=0, top_p=0.1, max_tokens=10_000)
        (choice,), usage = response.choices, response.usage
        assert (choice.finish_reason, json.loads(choice.message.tool_calls[0].function.arguments)) == (
            "tool_calls",
            {"a": 1, "b": 2},
        )
        assert (usage.prompt_tokens, usage.completion_tokens) == (
            len(chat.engine.prompts[0]),
            len(sampled) + 1,
        )
        rewritten = {
            "id": "mine",
            "type": "function",
            "function": {"name": "add", "arguments": '{\n"b": 2.0, "a": 1}'},
        }
        history = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
        history += [{"role": "assistant", "content": "ab\n", "tool_calls": [rewritten], "refusal": None}]
        assert (
            await chat.say([*history, {"role": "tool", "tool_call_id": "mine", "content": "3"}], tools=TOOLS)
        ).content == "Three"
        return {"right": 1.0, "style": 0.5}

    sampled = encode("a") + encode("b") + encode(ADD)  # as no tokenizer would cut it
    episode = play(agent, [sampled, "Three"])
    (trace,), (first, second) = episode.traces, episode.engine.prompts
    assert (
        second[: len(first) + len(sampled)] == first + sampled == list(trace.tokens[: trace.turn_ends[0] - 1])
    )
    assert actions(trace) == f"ab{ADD}<|im_end|>Three<|im_end|>" and "Adds." in decode(first)
    assert {(each.temperature, each.top_p, each.max_tokens) for each in episode.engine.requests} == {
        (0.8, 1.0, 200)
    }
    assert (episode.reward, episode.turn_rewards, episode.ending, episode.final_text) == (
        1.5,
        [0, 1.5],
        "answered",
        "Three",
    )
    assert [each["role"] for each in episode.messages] == ["user", "assistant", "tool", "assistant"]
    (made,) = episode.tool_calls
    assert (made.name, made.result, made.valid) == ("add", "3", True) and made.seconds > 0


def test_only_what_is_new_in_a_request_is_sent_on_and_the_controller_makes_it_whole():
    chance, reader, latest = random.Random(0), RequestParser(), ChatRequest(0, [], [])
    messages, sent = [], 0
    for _ in range(300):
        kept = len(messages) if chance.random() < 0.8 else chance.randint(0, len(messages))
        new = [{"role": "user", "content": chance.choice("ab")} for _ in range(chance.randint(not kept, 2))]
        messages, tools = messages[:kept] + new, chance.choice([TOOLS, []])
        with pytest.raises(RequestError, match=f"message {len(messages) + 1} needs a 'role'"):
            reader.read(json.dumps({"messages": [*messages, {}]}).encode())
        call, _ = reader.read(json.dumps({"messages": messages, "tools": tools}).encode())
        latest, sent = call.made_whole(latest), max(sent, len(call.messages))
        assert (latest.messages, latest.tools) == (messages, tools)
    assert sent == 2


def test_a_sub_agent_a_rewritten_history_and_a_branch_each_start_a_trace_and_no_token_is_an_action_twice():
    async def agent(chat):
        history = [*HELLO, await chat.say()]
        await chat.say([{"role": "developer", "content": "You are a helper."}, *HELLO])
        await chat.say([*history, {"role": "user", "content": "More"}])
        await chat.say([*history, {"role": "user", "content": "Other"}])
        await chat.say(
            [*HELLO, {"role": "assistant", "content": "A summary"}, {"role": "user", "content": "More"}]
        )

    episode = play(agent, ["One", "Helper", "Two", "Branch", "After"])
    assert [actions(each).replace("<|im_end|>", ".") for each in episode.traces] == [
        "One.Two.",
        "Helper.",
        "Branch.",
        "After.",
    ]
    contexts = [list(trace.tokens[: end - 1]) for trace in episode.traces for end in trace.turn_ends]
    said = ["One", "Helper", "Two", "Branch", "After"]
    assert sorted(contexts) == sorted(
        prompt + encode(text) for prompt, text in zip(episode.engine.prompts, said, strict=True)
    )
    assert "One" in decode(episode.traces[2].tokens) and episode.turns == 5


def test_the_reward_goes_to_the_last_answer_and_not_to_a_sub_agents():
    async def agent(chat):
        history = [*HELLO, await chat.say()]
        await chat.say([{"role": "system", "content": "You are a helper."}, *HELLO])
        await chat.say([*history, *HELLO])

    episode = play(agent, ["Plan", "Helper", "Final"])
    assert (episode.turn_rewards, episode.messages[-1]["content"]) == ([0, 0, 1], "Final")
    assert actions(episode.traces[-1]).endswith("Final<|im_end|>")
    for trace, version in zip(episode.traces, (3, 2), strict=True):
        trace.versions = [version] * len(trace)
    assert episode.oldest_version == 2


def test_of_two_samples_that_differ_only_in_their_reasoning_the_one_that_came_back_goes_on():
    async def agent(chat):
        first, _ = await chat.say(tools=TOOLS), await chat.say(tools=TOOLS)
        result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "3"}
        await chat.say([*HELLO, first, result], tools=TOOLS)

    episode = play(
        agent, [*(f"<think>\n{each}\n</think>\n\n{ADD}" for each in ("AAA", "BBB")), "Done"], "qwen3"
    )
    assert ["AAA" in actions(each) for each in episode.traces] == [True]
    assert [each.result for each in episode.tool_calls] == ["3"]


def test_a_result_is_noted_although_the_history_was_rewritten():
    async def agent(chat):
        message = await chat.say(tools=TOOLS)
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Error: no"}
        await chat.say([{"role": "system", "content": "Step 2"}, *HELLO, message, result], tools=TOOLS)

    assert [(each.result, each.error) for each in play(agent, [ADD, "Oh"]).tool_calls] == [
        ("Error: no", True)
    ]


def test_calls_at_once_are_sampled_side_by_side():
    async def agent(chat):
        chat.engine.gate.clear()
        asking = asyncio.gather(*(chat.say(seed=seed) for seed in range(3)))
        while len(chat.engine.requests) < 3:
            await asyncio.sleep(0.01)
        chat.engine.gate.set()
        assert {each.content for each in await asking} == {"A", "B", "C"}

    assert len(play(agent, "ABC").traces) == 3


@pytest.mark.parametrize(
    ("echoes", "follows", "traces"), [(False, "tool", 1), (True, "tool", 1), (False, "user", 2)]
)
def test_reasoning_is_kept_whether_or_not_the_client_sends_it_back_until_the_template_drops_it(
    echoes, follows, traces
):
    async def agent(chat):
        message = (await chat.say(tools=TOOLS)).to_dict()
        assert message["reasoning_content"] == "ponder"
        message = message if echoes else message | {"reasoning_content": None}
        await chat.say([*HELLO, message, {"role": follows, "content": "3"}], tools=TOOLS)

    episode = play(agent, [f"<think>\nponder\n</think>\n\n{ADD}", "Done"], "qwen3")
    assert len(episode.traces) == traces and ("ponder" in decode(episode.engine.prompts[1])) == (traces == 1)


def test_a_stream_adds_up_to_the_same_answer_and_the_models_are_listed():
    async def agent(chat):
        options = {"model": "any", "messages": HELLO, "stream_options": {"include_usage": True}}
        async with chat.client.chat.completions.stream(**options) as stream:
            final = await stream.get_final_completion()
        (choice,) = final.choices
        assert (choice.message.content, choice.finish_reason, final.usage.completion_tokens > 0) == (
            "So",
            "tool_calls",
            True,
        )
        assert [each.function.name for each in choice.message.tool_calls] == ["add", "made_up"]
        assert [each.id async for each in chat.client.models.list()] == [chat.endpoint.model]

    assert play(agent, [f"So\n{ADD}\n{call('made_up')}"]).ending == "finished"


def test_a_stop_text_and_a_lower_limit_cut_the_trace_too():
    async def agent(chat):
        assert (await chat.say(stop=["Seen:"])).content == "Act"
        assert (await chat.create(max_tokens=2, seed=1)).choices[0].finish_reason == "length"

    episode = play(agent, ["Act\nSeen: made up", "Long"])
    assert ([*map(actions, episode.traces)], episode.ending) == (["Act\nSeen:", "Lo"], "max_tokens")


def test_a_stop_text_is_looked_for_neither_in_reasoning_nor_in_the_end_of_the_turn():
    async def agent(chat):
        message = await chat.say(stop=["\n\n", "<|im_end|>"])
        assert (await chat.say([*HELLO, message, *HELLO], stop=["\n\n"])).content == "Two"

    episode = play(agent, ["One", "<think>\nso\n\nthen\n</think>\n\nTwo\n\nThree"], "qwen3")
    assert [*map(actions, episode.traces)] == ["One<|im_end|><think>\nso\n\nthen\n</think>\n\nTwo\n\n"]


@pytest.mark.parametrize("catches", [False, True])
def test_a_first_prompt_that_does_not_fit_skips_the_task_without_being_encoded_whole(catches, monkeypatch):
    async def agent(chat):
        monkeypatch.setattr(Renderer, "prompt", None)
        with suppress(*[openai.BadRequestError][:catches]):
            await chat.say([{"role": "user", "content": "x" * 10**7}])

    with pytest.raises(PromptTooLong):
        play(agent, [])


def test_a_clients_retry_gets_the_first_answer_and_is_trained_on_once():
    async def agent(chat):
        chat.engine.gate.clear()
        impatient = asyncio.ensure_future(chat.say())
        await chat.engine.asked.wait()
        impatient.cancel()
        with suppress(asyncio.CancelledError):
            await impatient
        chat.engine.gate.set()
        assert (await chat.say(extra_headers={"x-stainless-retry-count": "1"})).content == "First"

    episode = play(agent, ["First", "Second"])
    assert len(episode.engine.prompts) == episode.turns == 1


@pytest.mark.parametrize(("goes_on_from", "trained"), [(None, ["B"]), (0, ["AC"]), (1, ["BC"])])
def test_of_a_request_that_is_sent_again_only_the_answer_that_was_used_is_trained_on(goes_on_from, trained):
    async def agent(chat):
        answers = [await chat.say(), await chat.say()]
        if goes_on_from is not None:
            await chat.say([*HELLO, answers[goes_on_from], *HELLO])

    assert [actions(each).replace("<|im_end|>", "") for each in play(agent, "ABC").traces] == trained


def test_an_answer_that_nobody_stayed_for_is_not_trained_on():
    async def agent(chat):
        chat.engine.gate.clear()
        body = json.dumps({"messages": [{"role": "user", "content": "Gone"}]})
        reader, writer = await chat.open_socket(f"Content-Length: {len(body)}")
        writer.write(body.encode())
        await chat.engine.asked.wait()
        writer.write_eof()
        await reader.read()  # the server has hung up too
        chat.engine.gate.set()
        await chat.say()

    episode = play(agent, ["Lost", "Heard"])
    assert [*map(actions, episode.traces)] == ["Heard<|im_end|>"]


def test_each_bad_request_gets_its_own_error_and_the_episode_goes_on():
    def calling(arguments):
        return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}

    async def agent(chat):
        def post(content, path="/chat/completions"):
            return chat.client.post(path, cast_to=object, content=content)

        assert await chat.refusal(chat.client.with_options(api_key="guess").models.list()) == (
            401,
            "invalid_api_key",
        )
        assert await chat.refusal(post(b"{}", "/responses")) == (404, "unknown_url")
        for content in (b"{", b"[]", b"\xff", b"[" * 10**5, b'{"messages": NaN}'):
            assert await chat.refusal(post(content)) == (400, "invalid_json")
        image = {"type": "image_url", "image_url": {"url": "data:,"}}
        for options in (
            {"messages": []},
            {"messages": ["Hello"]},
            {"messages": [{"role": "user", "content": [image]}]},
            {"messages": [calling("{")]},
            {"messages": [calling('{"a":' * 600 + "1" + "}" * 600)]},
            {"messages": HELLO, "tools": [{"function": {"name": 5}}]},
            {"messages": HELLO, "n": 2},
            {"messages": HELLO, "stop": [""]},
            {"messages": HELLO, "max_tokens": "9"},
        ):
            assert await chat.refusal(post(json.dumps(options).encode())) == (400, "invalid_request"), options
        assert await chat.refusal(chat.say([{"role": "user", "content": "x" * 3000}])) == (
            400,
            "context_length_exceeded",
        )
        for headers, body in (
            (f"Content-Length: {MAX_REQUEST_BYTES + 1}", b""),
            (
                "Transfer-Encoding: chunked",
                b"%x\r\n" % (MAX_REQUEST_BYTES + 1) + b" " * (MAX_REQUEST_BYTES + 1),
            ),
        ):
            reader, writer = await chat.open_socket(headers)
            writer.write(body)
            assert b" 413 " in await reader.readline()
            writer.close()
        await post(json.dumps({"messages": [{"role": "user", "content": "Half a pair: \ud83d"}]}).encode())

    episode = play(agent, ["Fine"])
    assert (episode.turns, episode.ending) == (1, "answered")


def test_agents_that_crash_hang_or_misbehave_fail_alone_and_their_keys_die_with_them():
    endpoints, ended = [], asyncio.Event()

    async def crashes(chat):
        await chat.say()
        endpoints.append(chat.endpoint)
        ended.set()
        raise KeyError("oops")

    async def hangs(chat):
        await chat.say()
        await asyncio.Event().wait()

    async def never_asks(chat):
        return 1.0

    async def gives_text(chat):
        await chat.say()
        return "good"

    async def never_stops(chat):
        for seed in range(99):
            await chat.say(seed=seed)

    async def minds_the_limit(chat):
        with suppress(openai.BadRequestError):
            await never_stops(chat)
        return 0.25

    async def is_sound(chat):
        await ended.wait()
        expired = chat.client.with_options(api_key=endpoints[0].api_key)
        with suppress(openai.AuthenticationError):
            while await expired.models.list():
                await asyncio.sleep(0.01)
        assert await chat.refusal(expired.models.list()) == (401, "invalid_api_key")
        await chat.say()

    agents = [crashes, never_asks, gives_text, never_stops, minds_the_limit, is_sound]
    *failed, limited, sound = play_all(agents, ["Hi"] * 20, max_turns=2)
    failed += play_all([hangs], ["Hi"], episode_timeout=0.5)
    causes = [
        "raised KeyError: 'oops'",
        "without calling the model",
        "'good' for 'reward'",
        "catch that error",
        "episode_timeout",
    ]
    assert [(each.reward, cause in each.error) for each, cause in zip(failed, causes, strict=True)] == [
        (None, True)
    ] * 5
    assert [each.exceeded for each in failed] == [None, None, None, "max_turns", "time"]
    assert (limited.reward, limited.ending, sound.error, sound.reward) == (0.25, "max_turns", None, 1.0)


ASKING = """
import json, os, sys, urllib.request as http
task = json.load(sys.stdin)
body = json.dumps({"messages": [{"role": "user", "content": str(task)}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
answer = json.load(http.urlopen(http.Request(url, body, headers)))
print("chatter\\n" * 50_000)
"""


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [
        ("print(len(answer['choices'][0]['message']['content']) / 4)", 0.5),
        ("print(json.dumps({'one': 1, 'two': 2}))", 3.0),
        ("sys.exit('no luck')", "exited with status 1: no luck"),
        ("pass", "its last line must be its reward"),
    ],
)
def test_a_command_gets_its_task_and_its_endpoint_and_prints_its_reward(ending, outcome):
    (episode,) = play_all([None], ["Hi"], command=[sys.executable, "-c", ASKING + ending])
    assert episode.reward == outcome if isinstance(outcome, float) else outcome in episode.error
    assert episode.messages[0]["content"] == "{'agent': 0}"


def start_script(script, folder):
    """It starts a child that ignores SIGTERM, and writes that one's pid."""
    child = '(trap \'\' TERM; exec sleep 600) & echo $! > "$0.new"; mv "$0.new" "$0"'
    return run_command(
        ("sh", "-c", f"{child}; {script}", str(folder / "pid")), Task({}), Endpoint("", "", "")
    )


def assert_ends(folder):
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((folder / "pid").read_text()))
        eventually(lambda: is_gone(child))


def test_a_child_that_holds_the_output_neither_delays_the_reward_nor_outlives_it(tmp_path):
    assert asyncio.run(start_script("echo 0.5", tmp_path)) == 0.5
    assert_ends(tmp_path)


def test_a_command_that_never_returns_is_asked_to_end_and_then_killed_with_its_children(tmp_path):
    async def main():
        running = asyncio.create_task(
            start_script('trap \'touch "$0.asked"\' TERM; touch "$0.up"; wait', tmp_path)
        )
        await asyncio.to_thread(eventually, (tmp_path / "pid.up").exists)
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(main())
    assert (tmp_path / "pid.asked").exists()
    assert_ends(tmp_path)


def test_a_command_ends_when_its_worker_is_killed(tmp_path):
    code = "import asyncio, sys; from freewheel.envs.agent_command import *; "
    code += "asyncio.run(run_command(tuple(sys.argv[1:]), Task({}), Endpoint('', '', '')))"
    script = 'sleep 600 & echo $! > "$0"; kill -KILL $PPID; wait'
    assert subprocess.run([sys.executable, "-c", code, "sh", "-c", script, tmp_path / "pid"]).returncode == -9
    assert_ends(tmp_path)
