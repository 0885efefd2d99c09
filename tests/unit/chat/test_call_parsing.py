"""A call is read as it was meant, or the model is told. It never becomes another call, or an answer."""

import json
import random

import pytest

from freewheel.chat.formats import FORMATS
from freewheel.chat.messages import as_messages
from freewheel.chat.reply import parse_reply

PROPERTIES = {
    "list": {"type": "array"},
    "object": {"type": "object"},
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "either": {"anyOf": [{"type": "string"}, {"type": "array"}]},
}
SCHEMAS = [{"type": "function", "function": {"name": "note", "parameters": {"properties": PROPERTIES}}}]
TWO_VALUES = "<parameter=x>1</parameter><parameter=x>2</parameter>"


def read(tool_format, text):
    calls = parse_reply(text, FORMATS[tool_format], SCHEMAS).calls
    return [(call.name, call.arguments) if call.valid else "error" for call in calls]


@pytest.mark.parametrize(
    "rest", ['"parameters": {"x": 1}', '"args": {"x": 1}', '"x": 1', '"arguments": {"y": 2}, "x": 1']
)
def test_arguments_under_another_key_are_an_error_that_shows_the_right_one(rest):
    (call,) = parse_reply(f'<tool_call>{{"name": "note", {rest}}}</tool_call>').calls
    assert not call.valid
    assert '"arguments": {...}' in call.result


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ('{"parameters": {"x": 1}, "name": "note"}', [("note", {"x": 1})]),
        ('\n{"arguments": {"name": "x"}, "type": "function", "name": "other"}', [("other", {"name": "x"})]),
        ('{ "name" : "note" , "parameters" : {} }', [("note", {})]),
        ('{"name": "note"}', [("note", {})]),
        ('{"name": "note", "args": {"x": 1}}', ["error"]),
        ('{"type": "function", "function": "note", "parameters": {}}', ["error"]),
        ('{"parameters": {"x": 1,}, "name": "note"}', ["error"]),
        ("{'name': 'note', 'parameters': {}}", ["error"]),
        ('{"name": "Ada", "age": 36}', []),
        ('{"parameters": 7000000}', []),
        ('{"model": {"name": "note", "parameters": 7}}', []),
    ],
)
def test_llamas_calls_are_told_from_answers_whatever_the_order_of_keys(text, calls):
    assert read("llama", text) == calls


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("list", "['a']", ["a"]),
        ("list", "[True, None, {'k': -1.5}, (1,), null]", [True, None, {"k": -1.5}, [1], None]),
        ("object", "{'k': 'it\\'s'}", {"k": "it's"}),
        ("either", "['a']", ["a"]),
        ("either", "5", "5"),
        ("text", "['a']", "['a']"),
        ("count", "1,000", "1,000"),
        ("list", "[print('a')]", "[print('a')]"),
    ],
)
def test_a_tagged_value_may_be_written_as_python_writes_it(name, text, value):
    xml = f"<tool_call><function=note><parameter={name}>\n{text}\n</parameter></function></tool_call>"
    glm = f"<tool_call>note<arg_key>{name}</arg_key><arg_value>{text}</arg_value></tool_call>"
    assert read("xml", xml) == read("glm", glm) == [("note", {name: value})]


def test_an_xml_call_needs_no_opening_tag():
    text = "Sure.\n<function=note>\n<parameter=count>\n1\n</parameter>\n</function>\n</tool_call>"
    assert read("xml", text) == [("note", {"count": 1})]


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        ("xml", "<tool_call><function=f>" + TWO_VALUES + "</function></tool_call>"),
        ("hermes", '<tool_call>{"name": "a", "arguments": {}, "name": "b", "arguments": {}}</tool_call>'),
        ("olmo", "<function_calls>note(x=1, x=2)</function_calls>"),
        ("olmo", "<function_calls>note(1)</function_calls>"),
        ("olmo", "<function_calls>note(x=1 + 1)</function_calls>"),
        ("olmo", "<function_calls>note(x=1e999)</function_calls>"),
        ("olmo", "<function_calls>note(x='open)</function_calls>"),
        ("olmo", f"<function_calls>note(x={'[' * 3000}{']' * 3000})</function_calls>"),
        ("olmo", "<function_calls></function_calls>"),
        ("lfm", "<|tool_call_start|>[note(x=len('a'))]<|tool_call_end|>"),
        ("lfm", "<|tool_call_start|>[note(x=1)"),
        ("mistral", "[TOOL_CALLS]note[ARGS][1]"),
        ("mistral", '[TOOL_CALLS][{"name": "note"}]'),
    ],
    ids=lambda value: value[:40],
)
def test_a_broken_call_is_an_error(tool_format, text):
    assert read(tool_format, text) == ["error"]


def any_value(chance, depth=0):
    pieces = ["'", '"', "\\", "\n", ",", ")", "]", "=", "é", "😀", "</function_calls>", "[TOOL_CALLS]", "a"]
    values = ["".join(chance.choices(pieces, k=4)), chance.randint(-9, 9), -0.5, 1e-7, True, False, None]
    if depth < 2:
        values.append([any_value(chance, depth + 1) for _ in range(chance.randrange(3))])
        values.append({"k": any_value(chance, depth + 1)})
    return chance.choice(values)


def test_calls_written_as_python_or_json_are_read_back_and_damaged_ones_never_raise():
    chance = random.Random(0)
    for _ in range(300):
        calls = [(name, {"from": any_value(chance), "b-c": any_value(chance)}) for name in ("a.b", "c")]
        write = chance.choice([repr, json.dumps])
        written = []
        for name, arguments in calls:
            listed = ", ".join(f"{key}={write(value)}" for key, value in arguments.items())
            written.append(f"{name}({listed})")
        texts = {
            "olmo": "<function_calls>" + "\n".join(written) + "</function_calls>",
            "lfm": f"<|tool_call_start|>[{', '.join(written)}]<|tool_call_end|>",
            "mistral": "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(values)}" for name, values in calls),
        }
        for tool_format, text in texts.items():
            assert read(tool_format, text) == calls
            cut = chance.randrange(20, len(text))
            assert read(tool_format, text[:cut] + text[cut + 1 :])


def test_text_parts_are_joined_by_line_breaks():
    parts = [{"type": "text", "text": text} for text in ("Total: 12", "", "3 are red.")]
    assert as_messages([{"role": "user", "content": parts}])[0]["content"] == "Total: 12\n3 are red."
    with pytest.raises(ValueError, match="needs text"):
        as_messages([{"role": "user", "content": [{"type": "text", "text": None}]}])
