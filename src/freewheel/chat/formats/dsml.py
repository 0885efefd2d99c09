"""DeepSeek-V4.1."""

# ruff: noqa: RUF001

import re
from dataclasses import replace
from typing import Any

from freewheel.chat.formats.parsing import expect, json_or_python_value, unique_keys
from freewheel.chat.formats.protocol import Call, CallFormat, Schemas
from freewheel.chat.formats.reasoning import THINK

_OPEN = "<｜DSML｜ "
_CLOSE = "</｜DSML｜ "
_NAME = re.compile(rf'\s*{_OPEN}invoke name="([\w.-]+)">')
# A value never runs on into the next argument or call, as it would where a closing tag is missing.
_ARGUMENT = re.compile(
    rf'\s*{_OPEN}parameter name="([^"\n]+)" string="(true|false)">'
    rf'((?:(?!{_OPEN}\w+ name=").)*?)'
    rf"{_CLOSE}parameter>(?=\s*(?:{_OPEN}parameter |{_CLOSE}invoke>))",
    re.DOTALL,
)


class Dsml(CallFormat):
    """A block of calls, with tags around each argument that say whether it is bare text or JSON."""

    example = (
        f'{_OPEN}calls>{_OPEN}invoke name="NAME">{_OPEN}parameter name="KEY" string="true">TEXT'
        f"{_CLOSE}parameter>{_CLOSE}invoke>{_CLOSE}calls>"
    )
    vllm_parser = "deepseek_v41"
    opening = f"{_OPEN}calls>"
    closing = f"{_CLOSE}calls>"
    reasoning = replace(THINK, vllm_parser="deepseek_v41", padding="", gap="")

    def read(self, text: str, start: int, schemas: Schemas) -> tuple[list[Call], int]:
        name = _NAME.match(text, start)
        if not name:
            raise ValueError("it has no name")
        calls = []
        while name:
            arguments, end = _read_arguments(text, name.end())
            calls.append((name[1], arguments))
            name = _NAME.match(text, end)
        return calls, expect(text, end, self.closing)


FORMAT = Dsml()


def _read_arguments(text: str, start: int) -> tuple[dict[str, Any], int]:
    arguments = []
    end = start
    argument = _ARGUMENT.match(text, end)
    while argument:
        key, is_text, value = argument.groups()
        arguments.append((key, value if is_text == "true" else json_or_python_value(value)))
        end = argument.end()
        argument = _ARGUMENT.match(text, end)
    return unique_keys(arguments), expect(text, end, f"{_CLOSE}invoke>")
