"""Qwen3-Coder and Qwen3.5."""

import re

from freewheel.chat.formats.hermes import CALL_CLOSE, CALL_OPEN
from freewheel.chat.formats.protocol import Schemas
from freewheel.chat.formats.tagged import VALUE, TaggedFormat

# Qwen3-Coder often leaves the opening tag out.
_START = re.compile(rf"{CALL_OPEN}|(?=<function=)")


class Xml(TaggedFormat):
    """Tags that carry the tool's name and each argument's key."""

    example = "<function=NAME><parameter=KEY>VALUE</parameter></function>"
    vllm_parser = "qwen3_coder"
    name_pattern = re.compile(r"\s*<function=([^\s<>]+)>")
    # A closing tag ends a value only if another tag follows it.
    argument_pattern = re.compile(
        rf"\s*<parameter=([^<>\n]+)>\n?{VALUE}\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.DOTALL
    )
    final_tags = ("</function>", CALL_CLOSE)

    def find(self, text: str, position: int, schemas: Schemas) -> tuple[int, int] | None:
        start = _START.search(text, position)
        return start.span() if start else None


FORMAT = Xml()
