"""What is given out of an unfinished turn is never taken back, and is given out as early as it can be."""

import random
from functools import cache

import pytest
from tokenizers import Tokenizer, decoders, models

from freewheel.chat.formats import FORMATS, harmony
from freewheel.chat.partial_turn import PartialTurn
from freewheel.chat.vocabulary import Vocabulary

from support.chats import call, encode, make_renderer

CALLS = {
    "hermes": call("note", '{"text": "</tool_call>"}'),
    "xml": "<function=note>\n<parameter=text>\n</tool_call>\n</parameter>\n</function>\n</tool_call>",
    "llama": '{"name": "note", "parameters": {}}',
    "mistral": "[TOOL_CALLS]note[ARGS]{}",
    "harmony": f"{harmony.END}{harmony.START} to=functions.note<|channel|>commentary{harmony.BODY}{{}}",
}
"""For the other formats, the example that a model is shown is made into a call."""
PROSE = ["Hi", " ", "\n", "é😀", "<", "{", "}", '"', "STOP", "ST", "to="]


@cache
def renderer_for(tool_format):
    renderer = make_renderer()
    renderer.template.tool_format = tool_format
    renderer.template.reasoning = FORMATS[tool_format].reasoning
    return renderer


def valid_call(tool_format):
    call_format = FORMATS[tool_format]
    text = CALLS.get(tool_format) or call_format.example.replace("...", "").replace("=VALUE", "=1")
    return f"<tool_call>{text}</tool_call>" if tool_format == "glm" else text


def random_turn(tool_format, rng):
    call_format = FORMATS[tool_format]
    reasoning = call_format.reasoning
    markup = [call_format.opening, call_format.closing, reasoning.opening, reasoning.closing]
    markup += [reasoning.answer_header, *4 * [valid_call(tool_format)]]
    pieces = [reasoning.opening] if rng.random() < 0.3 else []
    for _ in range(rng.randint(1, 6)):
        piece = rng.choice(PROSE if rng.random() < 0.5 else markup)
        pieces.append(piece if rng.random() < 0.8 else piece[: rng.randint(0, len(piece))])
    return "".join(pieces)


@pytest.mark.parametrize("tool_format", FORMATS)
def test_each_state_begins_the_finished_turn_which_is_what_training_reads(tool_format):
    renderer = renderer_for(tool_format)
    rng = random.Random(tool_format)
    valid_calls = 0
    for _ in range(120):
        text = random_turn(tool_format, rng)
        context = encode(renderer.template.reasoning.opening if rng.random() < 0.2 else "Hello")
        stops = rng.choice([(), (), ("STOP",), ("\n ", "note", "|>H")])
        may_call = rng.random() < 0.9
        turn = PartialTurn(renderer, context, (), stops, may_call=may_call)
        states = []
        for token in encode(text)[: rng.choice([None, None, rng.randint(1, 40)])] or encode("."):
            turn.add(token)
            if turn.is_cut:
                break
            states.append(turn.so_far())
        whole = turn.finish()
        for state in states:
            assert whole.reasoning.startswith(state.reasoning), text
            assert whole.text.startswith(state.text), text
            assert whole.calls[: len(state.calls)] == state.calls, text
        if not turn.is_cut:
            assert whole == renderer.parse(context, turn.tokens, (), may_call=may_call), text
        valid_calls += sum(item.valid for item in whole.calls)
    assert valid_calls


def after(text, stops=(), tool_format="hermes"):
    turn = PartialTurn(renderer_for(tool_format), encode("Hello"), (), stops)
    for token in encode(text):
        turn.add(token)
    return turn


@pytest.mark.parametrize(
    ("text", "reasoning", "said", "call_count"),
    [
        ("Hello there ", "", "Hello there", 0),
        ("1 < 2 <tool", "", "1 < 2", 0),
        ("<thi", "", "", 0),
        ("<thin air", "", "<thin air", 0),
        ("<think>\nSo STOP</thi", "So STOP", "", 0),
        ("<think>So</think>\n\nYes, ST", "So", "Yes,", 0),
        (f'One {call("note")} two <tool_call>{{"na', "", "One  two", 1),
        (f"One <tool_call>?</tool_call> two {call('note')}", "", "One", 0),
    ],
)
def test_only_what_is_still_unclear_is_held_back(text, reasoning, said, call_count):
    state = after(text, ["STOP"]).so_far()
    assert (state.reasoning, state.text, len(state.calls)) == (reasoning, said, call_count)


def test_harmonys_channels_stream_too():
    text = "<|channel|>analysis<|message|>So<|end|><|start|>assistant<|channel|>final<|message|>Yes<|en"
    state = after(text, tool_format="harmony").so_far()
    assert (state.reasoning, state.text) == ("So", "Yes")


def test_a_character_waits_for_its_last_byte_and_a_turn_may_end_inside_one():
    turn = after("a")
    *first_bytes, last_byte = encode("😀")
    for token in first_bytes:
        turn.add(token)
        assert turn.so_far().text == "a"
    turn.add(last_byte)
    assert turn.so_far().text == "a😀"
    turn.add(first_bytes[0])
    assert turn.finish().text == "a😀\ufffd"


def test_sentencepieces_spaces_and_bytes_are_decoded_as_in_the_whole_text():
    pieces = ["▁", "▁a", "b", "<0xC3>", "<0xA9>"]
    tokenizer = Tokenizer(models.BPE({piece: 1000 + index for index, piece in enumerate(pieces)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    renderer = make_renderer()
    renderer.vocabulary = Vocabulary(tokenizer)
    turn = PartialTurn(renderer, [], ())
    unknown = 2000
    for token in (1001, 1002, 1001, 1000, 1001, unknown, 1001, 1003, 1004, 1003, 1004, 1001):
        turn.add(token)
    assert turn.so_far().text == turn.finish().text == "ab a  a aéé a"
