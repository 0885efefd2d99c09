"""How an outside agent's requests become an episode's traces."""

import asyncio
import json
from contextlib import suppress

import openai
import pytest

from freewheel.chat.renderer import Renderer
from freewheel.errors import InputError
from freewheel.rollout.runner import PromptTooLong

from support.chats import call, decode, encode
from support.gateway_agents import ADD, HELLO, TOOLS, actions, play, play_all
from support.waiting import until


def test_a_request_that_continues_reuses_the_sampled_tokens_although_the_client_rewrote_the_call():
    async def agent(chat):
        response = await chat.create(tools=TOOLS, temperature=0, top_p=0.1, max_tokens=10_000)
        (choice,) = response.choices
        usage = response.usage
        assert choice.finish_reason == "tool_calls"
        assert json.loads(choice.message.tool_calls[0].function.arguments) == {"a": 1, "b": 2}
        assert usage.prompt_tokens == len(chat.engine.prompts[0])
        assert usage.completion_tokens == len(sampled) + 1
        rewritten = {
            "id": "mine",
            "type": "function",
            "function": {"name": "add", "arguments": '{\n"b": 2.0, "a": 1}'},
        }
        history = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
        history += [{"role": "assistant", "content": "ab\n", "tool_calls": [rewritten], "refusal": None}]
        history += [{"role": "tool", "tool_call_id": "mine", "content": "3"}]
        assert (await chat.say(history, tools=TOOLS)).content == "Three"
        return {"right": 1.0, "style": 0.5}

    sampled = encode("a") + encode("b") + encode(ADD)  # as no tokenizer would cut it
    episode = play(agent, [sampled, "Three"])
    (trace,) = episode.traces
    first, second = episode.engine.prompts
    assert second[: len(first) + len(sampled)] == first + sampled
    assert list(trace.tokens[: trace.turn_ends[0] - 1]) == first + sampled
    assert actions(trace) == f"ab{ADD}<|im_end|>Three<|im_end|>" and "Adds." in decode(first)
    for request in episode.engine.requests:
        assert (request.temperature, request.top_p, request.max_tokens) == (0.8, 1.0, 200)
    assert (episode.reward, episode.turn_rewards) == (1.5, [0, 1.5])
    assert (episode.ending, episode.final_text) == ("answered", "Three")
    assert [message["role"] for message in episode.messages] == ["user", "assistant", "tool", "assistant"]
    (made,) = episode.tool_calls
    assert (made.name, made.result, made.valid) == ("add", "3", True) and made.seconds > 0


def test_a_sub_agent_a_rewritten_history_and_a_branch_each_start_a_trace_and_no_token_is_an_action_twice():
    async def agent(chat):
        history = [*HELLO, await chat.say()]
        await chat.say([{"role": "developer", "content": "You are a helper."}, *HELLO])
        await chat.say([*history, {"role": "user", "content": "More"}])
        await chat.say([*history, {"role": "user", "content": "Other"}])
        await chat.say(
            [*HELLO, {"role": "assistant", "content": "A summary"}, {"role": "user", "content": "More"}]
        )

    said = ["One", "Helper", "Two", "Branch", "After"]
    episode = play(agent, said)
    trained = [actions(trace).replace("<|im_end|>", ".") for trace in episode.traces]
    assert trained == ["One.Two.", "Helper.", "Branch.", "After."]
    contexts = [list(trace.tokens[: end - 1]) for trace in episode.traces for end in trace.turn_ends]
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
        trace.own_versions = [version] * len(trace.own_tokens)
    assert episode.oldest_version == 2


def test_of_two_samples_that_differ_only_in_their_reasoning_the_one_that_came_back_is_continued():
    async def agent(chat):
        first = await chat.say(tools=TOOLS)
        await chat.say(tools=TOOLS)
        result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "3"}
        await chat.say([*HELLO, first, result], tools=TOOLS)

    episode = play(
        agent, [*(f"<think>\n{thought}\n</think>\n\n{ADD}" for thought in ("AAA", "BBB")), "Done"], "qwen3"
    )
    assert ["AAA" in actions(trace) for trace in episode.traces] == [True]
    assert [tool_call.result for tool_call in episode.tool_calls] == ["3"]


def test_a_result_is_noted_although_the_history_was_rewritten():
    async def agent(chat):
        message = await chat.say(tools=TOOLS)
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Error: no"}
        await chat.say([{"role": "system", "content": "Step 2"}, *HELLO, message, result], tools=TOOLS)

    (tool_call,) = play(agent, [ADD, "Oh"]).tool_calls
    assert (tool_call.result, tool_call.error) == ("Error: no", True)


def test_calls_at_once_are_sampled_side_by_side():
    async def agent(chat):
        chat.engine.gate.clear()
        asking = asyncio.gather(*(chat.say(seed=seed) for seed in range(3)))
        await until(lambda: len(chat.engine.requests) >= 3)
        chat.engine.gate.set()
        assert {answer.content for answer in await asking} == {"A", "B", "C"}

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


@pytest.mark.parametrize(("continued", "trained"), [(None, ["B"]), (0, ["AC"]), (1, ["BC"])])
def test_of_a_request_that_is_sent_again_only_the_answer_that_was_used_is_trained_on(continued, trained):
    async def agent(chat):
        answers = [await chat.say(), await chat.say()]
        if continued is not None:
            await chat.say([*HELLO, answers[continued], *HELLO])

    assert [actions(trace).replace("<|im_end|>", "") for trace in play(agent, "ABC").traces] == trained


@pytest.mark.parametrize("arguments", ["", " ", None, "null"])
def test_blank_arguments_in_a_history_are_no_arguments(arguments):
    async def agent(chat):
        turn = (await chat.say(tools=TOOLS)).model_dump()
        turn["tool_calls"][0]["function"]["arguments"] = arguments
        await chat.say(
            [*HELLO, turn, {"role": "tool", "tool_call_id": "call_0", "content": "0"}], tools=TOOLS
        )

    assert len(play(agent, [call("add"), "Done"]).traces) == 1


def test_with_tool_choice_none_a_call_is_only_text():
    async def agent(chat):
        (choice,) = (await chat.create(tools=TOOLS, tool_choice="none")).choices
        assert (choice.message.content, choice.message.tool_calls) == (ADD, None)
        assert choice.finish_reason == "stop"

    assert play(agent, [ADD]).tool_calls == []


def test_without_parallel_calls_only_the_first_is_made_and_stays_in_the_history():
    async def agent(chat):
        turn = await chat.say(tools=TOOLS, parallel_tool_calls=False)
        assert [tool_call.function.name for tool_call in turn.tool_calls] == ["add"]
        await chat.say(
            [*HELLO, turn, {"role": "tool", "tool_call_id": "call_0", "content": "3"}], tools=TOOLS
        )

    episode = play(agent, [f"{ADD}\n{call('second')}", "Done"])
    assert "second" in actions(episode.traces[0])
    assert "second" not in decode(episode.engine.prompts[1])


def test_tools_for_a_template_with_an_unknown_format_stop_the_run():
    with pytest.raises(InputError, match="format of its own"):
        play_all([lambda chat: chat.say(tools=TOOLS)], ["Done"], "phi4_mini")
