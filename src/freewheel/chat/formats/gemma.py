"""Gemma 4."""

import re
from typing import Any

from freewheel.chat.formats.parsing import expect, json_or_python_value, skip_space, unique_keys
from freewheel.chat.formats.protocol import Call, CallFormat, Schemas
from freewheel.chat.formats.reasoning import ReasoningFormat
from freewheel.chat.formats.rewriting import for_calling_turns

QUOTE = '<|"|>'
_QUOTE = re.escape(QUOTE)
_NAME = re.compile(r"\s*call:\s*([\w.-]+)\s*(?=\{)")
_SCALAR = re.compile(r"(?:-?\d[\d.eE+-]*|true|false|null|None)(?=\s*[,\]}])")
# A key has no quotes, so a colon ends it only if a value follows, as in {12:30:true}.
_BARE_KEY = re.compile(rf"((?:(?!{_QUOTE})[^,{{}}])*?):(?=\s*(?:{_QUOTE}|[{{\[]|{_SCALAR.pattern}))")


class Gemma(CallFormat):
    """Like JSON, but keys are bare, and a string stands unescaped between two tokens of its own."""

    example = f"<|tool_call>call:NAME{{KEY:{QUOTE}TEXT{QUOTE}}}<tool_call|>"
    vllm_parser = "gemma4"
    opening = "<|tool_call>"
    closing = "<tool_call|>"
    end_of_calls = "<|tool_response>"
    reasoning = ReasoningFormat("<|channel>thought", "<channel|>", "gemma4", padding="\n")
    steps = for_calling_turns(
        "The template would end the model's turn after text beside a call, so that text joins the reasoning.",
        r"""        {%- set thought = [reasoning, text] | select | join('\n\n') -%}
        {%- set turns = [dict(message, content='', reasoning=thought, reasoning_content=thought)] -%}
""",
    )

    def read(self, text: str, start: int, schemas: Schemas) -> tuple[list[Call], int]:
        name = _NAME.match(text, start)
        if not name:
            raise ValueError("it has no name")
        arguments, end = _read_value(text, name.end())
        return [(name[1], arguments)], expect(text, end, self.closing)


FORMAT = Gemma()


def _read_value(text: str, position: int) -> tuple[Any, int]:
    start = skip_space(text, position)
    if text.startswith(QUOTE, start):
        end = text.find(QUOTE, start + len(QUOTE))
        if end < 0:
            raise ValueError("a string is not closed")
        return text[start + len(QUOTE) : end], end + len(QUOTE)
    if text.startswith("{", start):
        pairs, end = _read_items(text, start + 1, "}")
        return unique_keys(pairs), end
    if text.startswith("[", start):
        return _read_items(text, start + 1, "]")
    scalar = _SCALAR.match(text, start)
    if not scalar:
        raise ValueError(f"text must stand between two {QUOTE}")
    return json_or_python_value(scalar[0]), scalar.end()


def _read_items(text: str, start: int, bracket: str) -> tuple[list[Any], int]:
    """A list's values or an object's pairs, up to the closing `bracket`."""
    read_item = _read_pair if bracket == "}" else _read_value
    items: list[Any] = []
    end = skip_space(text, start)
    while not text.startswith(bracket, end):
        if items:
            end = expect(text, end, ",")
        item, end = read_item(text, end)
        items.append(item)
        end = skip_space(text, end)
    return items, end + 1


def _read_pair(text: str, position: int) -> tuple[Any, int]:
    start = skip_space(text, position)
    if text.startswith(QUOTE, start):
        key, end = _read_value(text, start)
        end = expect(text, end, ":")
    else:
        bare = _BARE_KEY.match(text, start)
        if not bare:
            raise ValueError(f"each key needs a value, and text must stand between two {QUOTE}")
        key = bare[1].strip()
        end = bare.end()
    value, end = _read_value(text, end)
    return (key, value), end
