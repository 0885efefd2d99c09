"""LFM2 and LFM2.5."""

from freewheel.chat.formats.pythonic import PythonicFormat
from freewheel.chat.formats.rewriting import for_calling_turns

_WRITE_CALLS = for_calling_turns(
    "Some LFM templates drop calls, or leave quotes unescaped. These are written as the newest writes them.",
    r"""        {%- set own = namespace(calls=[]) -%}
        {%- for call in message.tool_calls -%}
            {%- set written = namespace(arguments=[]) -%}
            {%- for key, value in (call.function.arguments or {}) | items -%}
                {%- if value is string -%}
                    {%- set value = value | replace('\\', '\\\\') | replace("'", "\\'") -%}
                    {%- set value = "'" ~ value | replace('\n', '\\n') | replace('\r', '\\r') ~ "'" -%}
                {%- elif value is iterable -%}
                    {%- set value = value | tojson -%}
                {%- endif -%}
                {%- set written.arguments = written.arguments + [key ~ '=' ~ value] -%}
            {%- endfor -%}
            {%- set arguments = written.arguments | join(', ') -%}
            {%- set own.calls = own.calls + [call.function.name ~ '(' ~ arguments ~ ')'] -%}
        {%- endfor -%}
        {%- set text = text ~ '<|tool_call_start|>[' ~ own.calls | join(', ') ~ ']<|tool_call_end|>' -%}
        {%- set turns = [dict(other_keys, content=text)] -%}
""",
)


class Lfm(PythonicFormat):
    """A Python list of calls."""

    example = "<|tool_call_start|>[NAME(KEY=VALUE)]<|tool_call_end|>"
    vllm_parser = "lfm2"
    opening = "<|tool_call_start|>"
    closing = "<|tool_call_end|>"
    left_bracket = "["
    right_bracket = "]"
    steps = _WRITE_CALLS


FORMAT = Lfm()
