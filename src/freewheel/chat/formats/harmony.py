"""gpt-oss. A turn is several messages, and each has a header that names its channel and any recipient."""

import re
from typing import NamedTuple

from freewheel.chat.formats.parsing import as_arguments, read_json
from freewheel.chat.formats.protocol import Call, CallFormat, Schemas
from freewheel.chat.formats.reasoning import ReasoningFormat
from freewheel.chat.formats.rewriting import for_calling_turns
from freewheel.common_prefix import unfinished_start

START = "<|start|>assistant"
BODY = "<|message|>"
END = "<|end|>"
_NEXT_MESSAGE = re.compile(rf"(?:{re.escape(END)}\s*)?{re.escape(START)}")
_HEADER_START = re.compile(r"\s*(?:<\|channel\|>|to=)")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
# The template names the recipient before the channel, and the model usually names it after.
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]*)")

_THINKING_KEY = for_calling_turns(
    "The template takes either text or `thinking` beside a call, and writes both as reasoning.",
    r"""        {%- set thinking = [reasoning, text] | select | join('\n\n') -%}
        {%- set turns = [dict(message, content='', thinking=thinking)] -%}
""",
)
_ONE_CALL_A_TURN = r"""{#- The template writes one call a turn, so each goes before its own result. -#}
{%- set fw = namespace(messages=[], calls=[]) -%}
{%- for message in messages -%}
    {%- if message.role != 'tool' -%}
        {%- set fw.calls = message.tool_calls or [] -%}
    {%- elif fw.calls -%}
        {%- set call = fw.calls | selectattr('id', 'eq', message.tool_call_id) | first or fw.calls[0] -%}
        {%- if loop.previtem.role == 'tool' -%}
            {%- set fw.messages = fw.messages + [{'role': 'assistant', 'tool_calls': [call]}] -%}
        {%- else -%}
            {%- set fw.messages = fw.messages[:-1] + [dict(loop.previtem, tool_calls=[call])] -%}
        {%- endif -%}
    {%- endif -%}
    {%- set fw.messages = fw.messages + [message] -%}
{%- endfor -%}
{%- set messages = fw.messages -%}
"""
_PRINTABLE_SCHEMAS = r"""{#- The template needs each description, and some defaults, as text. -#}
{%- set fw = namespace(tools=[]) -%}
{%- for tool in tools or [] -%}
    {%- set function = tool.get('function', tool) -%}
    {%- set schema = function.parameters or {} -%}
    {%- set own = namespace(items=[]) -%}
    {%- for key, item in (schema.properties or {}) | items -%}
        {%- if (item.enum or item.oneOf) and item.default is defined and item.default is not string -%}
            {%- set item = dict(item, default=item.default | tojson) -%}
        {%- endif -%}
        {%- set own.items = own.items + [(key, item)] -%}
    {%- endfor -%}
    {%- set schema = dict(schema, properties=dict(own.items)) -%}
    {%- set function = dict(function, description=function.description or '', parameters=schema) -%}
    {%- set fw.tools = fw.tools + [{'type': 'function', 'function': function}] -%}
{%- endfor -%}
{%- set tools = fw.tools -%}
"""


class _Message(NamedTuple):
    """One of the messages of a turn."""

    header: str
    body: str
    body_start: int
    markup: str

    @property
    def is_call(self) -> bool:
        return bool(_RECIPIENT.search(self.header))

    @property
    def is_reasoning(self) -> bool:
        channel = _CHANNEL.search(self.header)
        return channel is not None and channel[1] == "analysis" and not self.is_call


class Channels(ReasoningFormat):
    """Reasoning is the channel `analysis`. What the other channels say to no recipient is the turn's text."""

    def split(self, text: str, is_open: bool) -> tuple[str | None, str]:
        thoughts = []
        rest = []
        for message in _messages(text):
            if message.is_reasoning:
                thoughts.append(message.body.strip())
            else:
                rest.append(START + message.markup if message.is_call else message.body)
        reasoning = "\n\n".join(filter(None, thoughts)) if thoughts else None
        return reasoning, "\n".join(rest)

    def answer_start(self, text: str, is_open: bool) -> int:
        starts = (message.body_start for message in _messages(text) if not message.is_reasoning)
        return next(starts, len(text))

    def settled(self, text: str, is_open: bool) -> str:
        boundaries = list(_NEXT_MESSAGE.finditer(text))
        start, header_start = boundaries[-1].span() if boundaries else (0, 0)
        if BODY not in text[header_start:]:  # any text may yet turn out to be a header
            return text[:start]
        before_start = text[: unfinished_start(text, START)]
        if before_start.rstrip().endswith(END):
            return before_start.rstrip().removesuffix(END)
        return text[: min(len(before_start), unfinished_start(text, END))]

    def write(self, reasoning: str, text: str, calls: str, is_open: bool) -> str:
        messages = [self.opening + reasoning] if reasoning else []
        if not calls:
            messages.append(self.answer_header + text)
        elif text:
            messages += [f"<|channel|>commentary{BODY}{text}", f" {calls}"]
        else:
            messages.append(f" {calls}")
        return (END + START).join(messages)


class Harmony(CallFormat):
    """A message to a recipient, whose body is the arguments as JSON. It reads what `Channels` left."""

    example = f"to=functions.NAME<|channel|>commentary json{BODY}{{...}}"
    vllm_parser = "openai"
    opening = START
    closing = ""
    end_of_calls = "<|call|>"
    reasoning = Channels(
        f"<|channel|>analysis{BODY}", END, "openai_gptoss", answer_header=f"<|channel|>final{BODY}"
    )
    steps = _THINKING_KEY + _ONE_CALL_A_TURN + _PRINTABLE_SCHEMAS

    def read(self, text: str, start: int, schemas: Schemas) -> tuple[list[Call], int]:
        header, marker, _ = text[start:].partition(BODY)
        recipient = _RECIPIENT.search(header)
        if not (recipient and recipient[1]):
            raise ValueError("it has no name")
        if not marker:
            raise ValueError("it has no arguments")
        arguments, end = read_json(text, start + len(header) + len(BODY))
        if text[end:].strip():
            raise ValueError("a turn has one call and nothing after it")
        return [(recipient[1], as_arguments(arguments))], len(text)

    def skip(self, text: str, start: int) -> int:
        return len(text)


FORMAT = Harmony()


def _messages(text: str) -> list[_Message]:
    """The prompt has begun the first. Text with no header is a message on no channel."""
    messages = []
    start = 0
    for boundary in [*_NEXT_MESSAGE.finditer(text), None]:
        end = boundary.start() if boundary else len(text)
        markup = text[start:end].removesuffix(END)
        header, marker, body = markup.partition(BODY)
        if marker or _HEADER_START.match(markup):
            messages.append(_Message(header, body, start + len(header) + len(marker), markup))
        else:
            messages.append(_Message("", markup, start, markup))
        start = boundary.end() if boundary else end
    return messages
