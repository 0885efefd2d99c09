"""Reads values that a model writes as Python does, such as `['a', None]`. Nothing is ever run."""

import ast
import re
import warnings
from typing import Any

_JSON_WORDS = {"true": True, "false": False, "null": None}
_STRING = re.compile(r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*\"""", re.DOTALL)
_TOKEN = re.compile(rf"{_STRING.pattern}|[][(){{}},'\"]", re.DOTALL)


def read_literal(text: str) -> Any:
    """Raises ValueError unless it is a value that JSON can hold. JSON's own words may be mixed in."""
    # Models often write a real line break inside a string.
    one_line = _STRING.sub(lambda found: found[0].replace("\n", "\\n").replace("\r", "\\r"), text)
    try:
        with warnings.catch_warnings(action="ignore"):  # of an escape such as \d, which stays as it is
            return _value(ast.parse(one_line.strip(), mode="eval").body)
    except (SyntaxError, MemoryError, RecursionError):
        raise ValueError("a value is not a literal") from None


def literal_end(text: str, start: int) -> int:
    """Where the value at `start` of a list of arguments ends: at the next comma or bracket outside it."""
    depth = 0
    for token in _TOKEN.finditer(text, start):
        if token[0] in ("'", '"'):
            raise ValueError("a string is not closed")
        if token[0] in ("(", "[", "{"):
            depth += 1
        elif depth == 0 and token[0] in (",", ")", "]", "}"):
            return token.start()
        elif token[0] in (")", "]", "}"):
            depth -= 1
    raise ValueError("a bracket is not closed")


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
        case ast.Name(id=word) if word in _JSON_WORDS:
            return _JSON_WORDS[word]
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return {str(_value(key)): _value(item) for key, item in zip(keys, values, strict=True)}
    raise ValueError("a value is not a literal")
