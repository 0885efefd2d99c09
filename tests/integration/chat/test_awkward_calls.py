"""What a template writes for a call is read back as that call, whatever its arguments hold."""

import json
import random

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from freewheel.chat.formats import FORMATS
from freewheel.errors import InputError

from support.chats import MARKERS, template_source, user
from support.templates import EXPECTED, NAMES, TOKENS, chosen_format, make

QUICK = [names[-1] for names in EXPECTED.values()]
EVERY_TEMPLATE = [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in NAMES]
PIECES = [*"'\"\\\n\t\r ,:=(){}[]<>&é😀a", "\\n", "1", "1.50", "null", "None", "true", "```", "{{ x }}"]
KEYS = ["text", "from", "file-name", "größe", "items", "name", "x2"]
TOOLS = ["note", "files.read", "get-weather", "Add_2"]
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


def any_value(chance, pieces, depth=0):
    kind = chance.choice(["text", "text", "scalar"] + ["list", "object"] * (depth < 2))
    count = chance.randrange(4)
    if kind == "text":
        return "".join(chance.choices(pieces, k=2 * count))
    if kind == "list":
        return [any_value(chance, pieces, depth + 1) for _ in range(count)]
    if kind == "object":
        return {key: any_value(chance, pieces, depth + 1) for key in chance.sample(KEYS, count)}
    return chance.choice([0, -7, 10**20, -0.5, 2.0, 1e-7, True, False, None])


def any_call(chance, name, pieces):
    keys = chance.sample(KEYS, chance.randrange(4))
    return {"name": name, "arguments": {key: any_value(chance, pieces) for key in keys}}


def schema_of(call):
    types = {key: TYPES.get(type(value), ["string", "null"]) for key, value in call["arguments"].items()}
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in types.items()}}
    return {"type": "function", "function": {"name": call["name"], "parameters": parameters}}


def turn_of(calls):
    listed = [{"id": call["name"], "type": "function", "function": call} for call in calls]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def as_json(calls):
    """Unlike Python's equality, this tells 1 from 1.0 and True."""
    return json.dumps(calls, sort_keys=True, ensure_ascii=False)


def random_turns(renderer, seed, pieces, count):
    chance = random.Random(seed)
    most_calls = 1 if chosen_format(renderer) in ("llama", "harmony") else 2
    for _ in range(count):
        tools = chance.sample(TOOLS, chance.randint(1, most_calls))
        yield [any_call(chance, tool, pieces) for tool in tools]


def read_back(reply):
    return as_json([{"name": call.name, "arguments": call.arguments} for call in reply.calls])


def write_and_read(renderer, context, calls):
    tokens = renderer.write(context, turn_of(calls))
    return renderer.parse(context, tokens, [schema_of(call) for call in calls])


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_awkward_arguments_come_back_unchanged_or_the_template_is_refused_by_name(name):
    renderer = make(template_source(name))
    context = renderer.prompt([user("Hi")], ())
    if chosen_format(renderer) == "refused":
        with pytest.raises(InputError, match="acme/chat has a format of its own"):
            renderer.write(context, turn_of([{"name": "note", "arguments": {}}]))
        return
    for calls in random_turns(renderer, name, PIECES, 30):
        reply = write_and_read(renderer, context, calls)
        assert (read_back(reply), reply.text) == (as_json(calls), "")
    markup = [*sorted(renderer.vocabulary.special), *MARKERS, "</parameter>", "</arg_value>"]
    markup += ["\ufdd0", "\\ufdd0\\ufdd1"]  # what markup is escaped with
    pieces = [f"{piece}." for piece in (*markup, FORMATS[renderer.template.tool_format].closing)]
    for calls in random_turns(renderer, name, pieces, 15):
        reply = write_and_read(renderer, context, calls)
        if '<|"|>' in str(calls):  # Gemma 4 has no way to write its own quotation mark in a string
            assert not all(call.valid for call in reply.calls)
        else:
            assert (read_back(reply), reply.text) == (as_json(calls), "")


def test_the_calls_that_are_written_for_older_lfm_templates_are_those_of_the_newest():
    renderer = make(template_source("lfm2"))
    newest = template_source("lfm2_2_5_v4")
    for calls in random_turns(renderer, 0, PIECES, 30):
        turn = turn_of(calls)
        published = render_jinja_template([[user("Hi"), turn]], chat_template=newest, **TOKENS)[0][0]
        assert published.endswith(renderer.vocabulary.decode(renderer.write([], turn)) + "\n")
