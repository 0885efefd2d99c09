"""Each field of a request is obeyed or refused."""

import json

import pytest
from test_gateway import ADD, HELLO, TOOLS, actions, play, play_all

from freewheel.errors import InputError
from freewheel.gateway.openai_chat import RequestError, RequestParser

from support.chats import call, decode


def read(ignored=(), **fields):
    return RequestParser(ignored).read(json.dumps({"messages": HELLO} | fields).encode())[0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tool_choice", "required"),
        ("tool_choice", {"type": "function", "function": {"name": "add"}}),
        ("response_format", {"type": "json_object"}),
        ("logprobs", True),
        ("logit_bias", {"1": 5}),
        ("presence_penalty", 0.5),
        ("functions", [{"name": "add"}]),
        ("reasoning_effort", "low"),
        ("chat_template_kwargs", {"enable_thinking": False}),
        ("stream", "false"),
        ("guided_regex", "a+"),
        ("max_completion_tokens", 0),
    ],
    ids=str,
)
def test_a_field_that_is_not_obeyed_is_refused_by_name_unless_the_source_ignores_it(name, value):
    with pytest.raises(RequestError) as caught:
        read(**{name: value})
    assert (caught.value.status, caught.value.param) == (400, name)
    assert caught.value.message.startswith(name)
    assert read([name], **{name: value}) == read()


def test_values_that_ask_for_nothing_are_accepted():
    neutral = {"tool_choice": "auto", "response_format": {"type": "text"}, "frequency_penalty": 0.0}
    assert read(**neutral, logprobs=False, audio=None, user="me", parallel_tool_calls=True, n=1) == read()


@pytest.mark.parametrize(("old", "new"), [(2, None), (None, 2), (2, 9), (9, 2)])
def test_either_limit_on_tokens_holds(old, new):
    assert read(max_tokens=old, max_completion_tokens=new).max_tokens == 2


def test_the_parts_of_a_message_are_kept_or_refused():
    turn = {"role": "assistant", "content": "So", "reasoning": "hm", "name": "Ada"}
    kept = read(messages=[*HELLO, turn]).messages[1]
    assert (kept["reasoning_content"], kept["name"]) == ("hm", "Ada")
    with pytest.raises(RequestError, match="function_call"):
        read(messages=[*HELLO, turn | {"function_call": {"name": "add", "arguments": "{}"}}])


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
        assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (
            ADD,
            None,
            "stop",
        )

    assert play(agent, [ADD]).tool_calls == []


def test_without_parallel_calls_only_the_first_is_made_and_stays_in_the_history():
    async def agent(chat):
        turn = await chat.say(tools=TOOLS, parallel_tool_calls=False)
        assert [each.function.name for each in turn.tool_calls] == ["add"]
        await chat.say(
            [*HELLO, turn, {"role": "tool", "tool_call_id": "call_0", "content": "3"}], tools=TOOLS
        )

    episode = play(agent, [f"{ADD}\n{call('second')}", "Done"])
    assert "second" in actions(episode.traces[0])
    assert "second" not in decode(episode.engine.prompts[1])


def test_a_source_can_have_a_field_ignored():
    async def agent(chat):
        assert (await chat.say(tools=TOOLS, tool_choice="required")).content == "No"
        assert await chat.refusal(chat.create(logprobs=True)) == (400, "invalid_request")

    play(agent, ["No"], gateway_ignores=["tool_choice"])


def test_tools_for_a_template_with_an_unknown_format_stop_the_run():
    with pytest.raises(InputError, match="format of its own"):
        play_all([lambda chat: chat.say(tools=TOOLS)], ["Done"], "lfm2")
