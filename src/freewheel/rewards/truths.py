"""The answers that a task accepts, from however its file stored them."""

import ast
from contextlib import suppress
from typing import Any

import regex

from freewheel.datafiles.columns import is_blank

_STRING = r"""(?:'(?:\\.|[^'\\\n])*+'|"(?:\\.|[^"\\\n])*+")"""
# As Python and JSON print a list of texts, or without the commas, as NumPy does.
_PRINTED_LIST = regex.compile(rf"\[\s*(?:({_STRING})\s*,?\s*)+\]")


def accepted_answers(value: Any) -> list[str]:
    """A list that a CSV file holds as text is a list too. One of numbers is not: it may be an interval."""
    if isinstance(value, list):
        return [str(item) for item in value if not is_blank(item)]
    text = str(value)
    printed = _PRINTED_LIST.fullmatch(text.strip())
    if printed:
        with suppress(ValueError, SyntaxError):
            return [*filter(str.strip, map(ast.literal_eval, printed.captures(1))), text]
    return [text]
