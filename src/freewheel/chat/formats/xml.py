"""Qwen3-Coder and Qwen3.5."""

import re

from freewheel.chat.formats.hermes import CALL_CLOSE, CALL_OPEN
from freewheel.chat.formats.protocol import Schemas
from freewheel.chat.formats.tagged import VALUE, TaggedFormat
from freewheel.common_prefix import unfinished_start

# Qwen3-Coder often leaves the opening tag out.
_FUNCTION_OPEN = "<function="
_START = re.compile(rf"{CALL_OPEN}|(?={_FUNCTION_OPEN})")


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

    def undecided_from(self, text: str) -> int:
        return min(super().undecided_from(text), unfinished_start(text, _FUNCTION_OPEN))


FORMAT = Xml()
