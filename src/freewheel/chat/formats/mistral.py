"""Mistral Medium 3.5 and Large 4."""

import re

from freewheel.chat.formats.parsing import as_arguments, read_json
from freewheel.chat.formats.protocol import Call, CallFormat, Schemas
from freewheel.chat.formats.reasoning import ReasoningFormat

_NAME = re.compile(r"\s*([\w.-]+)\s*\[ARGS\]\s*")


class Mistral(CallFormat):
    """A tag, the tool's name, another tag, and the arguments as JSON."""

    example = "[TOOL_CALLS]NAME[ARGS]{...}"
    vllm_parser = "mistral"
    opening = "[TOOL_CALLS]"
    closing = ""
    reasoning = ReasoningFormat("[THINK]", "[/THINK]", "mistral")

    def read(self, text: str, start: int, schemas: Schemas) -> tuple[list[Call], int]:
        name = _NAME.match(text, start)
        if not name:
            raise ValueError("it has no name")
        arguments, end = read_json(text, name.end())
        return [(name[1], as_arguments(arguments))], end


FORMAT = Mistral()
