"""Turns as each family's models write them, which is not always how their templates do."""

from datetime import datetime
from types import SimpleNamespace

import pytest
from transformers.utils import chat_template_utils

from freewheel.chat.call_results import pair_results
from freewheel.chat.transcript import Transcript, transcribe

from support.chats import SCHEMAS, template_source, user
from support.templates import make

THOUGHT = "<|channel|>analysis<|message|>Pin it.<|end|><|start|>assistant"
TO_PIN = '<|channel|>commentary to=functions.pin <|constrain|>json<|message|>{"label": "x"}<|call|>'
PIN = [("pin", {"label": "x"})]


@pytest.fixture(scope="module")
def gpt_oss():
    return make(template_source("gptoss"), eos=("<|return|>",))


def sample(renderer, text):
    """The transcript after one sampled turn, and the turn as it was read."""
    transcript = Transcript(renderer, SCHEMAS, 10**6, [], [])
    transcript.observe([user("Hi")])
    tokens = renderer.vocabulary.encode(text)
    assert [token in renderer.stop_tokens for token in tokens].index(True) == len(tokens) - 1
    return transcript, transcript.add_sampled(tokens, [0.0] * len(tokens), [0] * len(tokens))


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def calling(*call_ids):
    function = {"name": "pin", "arguments": {"label": "x"}}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in call_ids]
    return {"role": "assistant", "content": "", "tool_calls": calls}


@pytest.mark.parametrize(
    ("text", "reasoning", "said", "calls"),
    [
        (THOUGHT + TO_PIN, "Pin it.", "", PIN),
        (THOUGHT + TO_PIN.replace("commentary", "analysis"), "Pin it.", "", PIN),
        ("<|channel|>commentary<|message|>Now.<|end|><|start|>assistant" + TO_PIN, "", "Now.", PIN),
        (THOUGHT + "<|channel|>final<|message|>Done<|return|>", "Pin it.", "Done", []),
        ("<|channel|>final<|message|>Use to=functions.pin<|return|>", "", "Use to=functions.pin", []),
        ("<|channel|>analysis<|message|>to=functions.pin<|return|>", "to=functions.pin", "", []),
        (TO_PIN.replace('"x"}', '"x"'), "", "", [("", {})]),
        (TO_PIN.replace("functions.pin", ""), "", "", [("", {})]),
    ],
)
def test_gpt_oss_reasons_answers_and_calls_on_its_channels(gpt_oss, text, reasoning, said, calls):
    _, reply = sample(gpt_oss, text)
    assert (reply.reasoning, reply.text) == (reasoning, said)
    assert [(call.name, call.arguments) for call in reply.calls] == calls


def test_gpt_oss_gets_a_result_from_the_tool_that_it_called_and_keeps_its_reasoning(gpt_oss):
    transcript, _ = sample(gpt_oss, THOUGHT + TO_PIN)
    transcript.observe([result("call_0", "pinned")])
    answer = '<|start|>functions.pin to=assistant<|channel|>commentary<|message|>"pinned"<|end|>'
    assert gpt_oss.vocabulary.decode(transcript.context).endswith(
        f"{THOUGHT}{TO_PIN}{answer}<|start|>assistant"
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gptoss", TO_PIN.replace('"x"}', '"x"')),
        ("gemma4", "<|tool_call>call:pin{label:x}<tool_call|><|tool_response>"),
    ],
)
def test_the_error_for_a_broken_call_is_shown_by_a_template_that_writes_only_answers_to_calls(name, text):
    renderer = make(template_source(name))
    transcript, reply = sample(renderer, text)
    transcript.observe([result("call_0", reply.calls[0].result)])
    assert reply.calls[0].result in renderer.vocabulary.decode(transcript.context)


def test_gemma_4_reasons_in_its_channel_and_may_make_several_calls():
    renderer = make(template_source("gemma4"))
    call = '<|tool_call>call:pin{label:<|"|>x<|"|>}<tool_call|>'
    transcript, reply = sample(renderer, f"<|channel>thought\nTwice.\n<channel|>{call}{call}<|tool_response>")
    assert reply.reasoning == "Twice."
    assert [(call.name, call.arguments) for call in reply.calls] == PIN * 2
    transcript.observe([result("call_0", "first"), result("call_1", "second")])
    answer = '<|tool_response>response:pin{value:<|"|>TEXT<|"|>}<tool_response|>'
    answers = answer.replace("TEXT", "first") + answer.replace("TEXT", "second")
    assert call + answers in renderer.vocabulary.decode(transcript.context)


@pytest.mark.parametrize("name", ["glm4moe", "glm4moe_training"])
def test_glm_ends_a_turn_of_calls_with_one_observation_token(name):
    renderer = make(template_source(name))
    written = renderer.vocabulary.decode(renderer.write([], calling("call_0")))
    assert written.endswith("</tool_call><|observation|>")


def test_results_answer_calls_by_id_unless_the_calls_were_numbered_anew():
    def answered(*call_ids):
        results = [result(call_id, "") for call_id in call_ids]
        paired = pair_results([calling("call_0", "call_1"), *results])
        return [message["tool_call_id"] for message in paired[1:]]

    assert answered("call_1", "call_0") == ["call_1", "call_0"]
    assert answered("call_1", "call_2") == ["call_0", "call_1"]


def test_a_demonstration_is_written_alike_after_the_date_in_the_prompt_has_changed(monkeypatch):
    renderer = make(template_source("gptoss"))
    before = renderer.write([], calling("call_0"))
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(2030, 1, 2)))
    assert renderer.write([], calling("call_0")) == before
    (trace,) = transcribe(renderer, [user("Hi"), calling("call_0")], (), 10**6)
    assert "2030-01-02" in renderer.vocabulary.decode(trace.tokens)
