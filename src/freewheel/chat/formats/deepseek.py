"""DeepSeek-V3.1 and V3.2-Exp."""

# ruff: noqa: RUF001

import re

from freewheel.chat.formats.parsing import as_arguments, expect, read_json
from freewheel.chat.formats.protocol import Call, CallFormat, Schemas
from freewheel.chat.formats.rewriting import for_calling_turns, list_tools

CALLS_OPEN = "<｜tool▁calls▁begin｜>"
CALLS_CLOSE = "<｜tool▁calls▁end｜>"
CALL_OPEN = "<｜tool▁call▁begin｜>"
CALL_CLOSE = "<｜tool▁call▁end｜>"
SEPARATOR = "<｜tool▁sep｜>"

ARGUMENTS_AS_TEXT = for_calling_turns(
    "The template takes a call's arguments only as JSON text, and it shows no schemas.",
    r"""        {%- set own = namespace(calls=[]) -%}
        {%- for call in message.tool_calls -%}
            {%- set arguments = call.function.arguments or {} -%}
            {%- set arguments = arguments if arguments is string else arguments | tojson -%}
            {%- set function = dict(call.function, arguments=arguments) -%}
            {%- set own.calls = own.calls + [dict(call, type='function', function=function)] -%}
        {%- endfor -%}
        {%- set turns = [dict(message, content=text, tool_calls=own.calls)] -%}
""",
)


class Deepseek(CallFormat):
    """A block of calls. Each is the tool's name, a separator, and the arguments as JSON."""

    example = f"{CALLS_OPEN}{CALL_OPEN}NAME{SEPARATOR}{{...}}{CALL_CLOSE}{CALLS_CLOSE}"
    vllm_parser = "deepseek_v31"
    opening = CALLS_OPEN
    closing = CALLS_CLOSE
    steps = ARGUMENTS_AS_TEXT + list_tools(example)
    head = re.compile(rf"\s*{CALL_OPEN}\s*([\w.-]+)\s*{SEPARATOR}")
    """All of a call before its arguments. The group is the name."""
    final_tags: tuple[str, ...] = (CALL_CLOSE,)

    def read(self, text: str, start: int, schemas: Schemas) -> tuple[list[Call], int]:
        head = self.head.match(text, start)
        if not head:
            raise ValueError("it has no name")
        calls = []
        while head:
            arguments, end = read_json(text, head.end())
            calls.append((head[1], as_arguments(arguments)))
            for tag in self.final_tags:
                end = expect(text, end, tag)
            head = self.head.match(text, end)
        return calls, expect(text, end, self.closing)


FORMAT = Deepseek()
