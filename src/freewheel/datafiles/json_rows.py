"""Rows from JSON Lines, or from one JSON list. Each comes with the number of its line."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from freewheel.datafiles.text import read_text
from freewheel.errors import InputError

Rows: TypeAlias = Iterator[tuple[int, dict[str, Any]]]
MAX_ROW_CHARACTERS = 2**24
MAX_NESTING = 64
_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")
# A list, alone or as the value of an object's first key.
_LIST_START = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:\s*)?\[(?=\s*[{\]])')


def read_json_lines(path: Path) -> Rows:
    return _lines(path, read_text(path))


def read_json(path: Path) -> Rows:
    """A list of objects, an object that holds only such a list, or JSON Lines under another name."""
    text = read_text(path)
    first, _, rest = text.strip().partition("\n")
    if first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip().startswith("{"):
        return _lines(path, text)
    if start := _LIST_START.match(text):
        return _list(path, text, start.end(), closing="]}" if start[1] else "]")
    if first:
        raise InputError(f"{path} is not a list of objects. Write [{{...}}, {{...}}], or one object a line.")
    return iter(())


def _lines(path: Path, text: str) -> Rows:
    # Not splitlines(): that also breaks at characters that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), start=1):
        if line := line.strip():
            row, end = _row(path, line, 0, number)
            if end < len(line):
                raise InputError(
                    f"{path}, line {number}: text follows the object. Write one JSON object a line."
                )
            yield number, row


def _list(path: Path, text: str, position: int, closing: str) -> Rows:
    number, counted = 1, 0
    while not text.startswith("]", position := _skip_space(text, position)):
        number, counted = number + text.count("\n", counted, position), position
        row, position = _row(path, text, position, number)
        yield number, row
        position = _skip_space(text, position)
        if not text.startswith((",", "]"), position):
            raise InputError(f"{path}, line {number}: a comma or ] must follow the object that starts here.")
        position += text[position] == ","
    if "".join(text[position:].split()) != closing:
        line = number + text.count("\n", counted, position)
        raise InputError(f"{path}, line {line}: more follows the list. Keep only the list of objects.")


def _row(path: Path, text: str, start: int, number: int) -> tuple[dict[str, Any], int]:
    try:
        row, end = _DECODER.raw_decode(text, start)
        if not isinstance(row, dict):
            raise ValueError(f"found a {type(row).__name__}, and each row must be an object")
        if end - start > MAX_ROW_CHARACTERS:
            raise ValueError(f"the row is over {MAX_ROW_CHARACTERS:,} characters")
        source = text[start:end]
        if source.count("{") + source.count("[") > MAX_NESTING:
            check_nesting(row)
        if "\\ud" in source or "\\uD" in source:
            json.dumps(row, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        line = number + text.count("\n", start, error.pos)
        raise InputError(
            f"{path}, line {line}: not valid JSON ({error.msg} at column {error.colno}). "
            "Write one object a line in a .jsonl file, or a list of objects in a .json file."
        ) from None
    except UnicodeEncodeError:
        raise InputError(
            f"{path}, line {number}: a \\u escape is half of a surrogate pair. Mend or drop it."
        ) from None
    except (ValueError, RecursionError) as error:
        reason = error if isinstance(error, ValueError) else f"it is nested over {MAX_NESTING} deep"
        raise InputError(f"{path}, line {number}: {reason}. Mend or drop it.") from None
    return row, end


def check_nesting(row: Any) -> None:
    level = [row]
    for _ in range(MAX_NESTING):
        inside = (part for each in level for part in (each.values() if isinstance(each, dict) else each))
        if not (level := [part for part in inside if isinstance(part, dict | list)]):
            return
    raise ValueError(f"it is nested over {MAX_NESTING} deep")


def _skip_space(text: str, position: int) -> int:
    return space.end() if (space := _SPACE.match(text, position)) else position
