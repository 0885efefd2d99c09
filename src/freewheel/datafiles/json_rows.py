"""Rows from JSON Lines, each with its line number, or from one JSON list, each with its position."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from freewheel.datafiles.text import read_text
from freewheel.errors import InputError

Rows: TypeAlias = Iterator[tuple[int, dict[str, Any]]]
MAX_ROW_CHARACTERS = 2**24
MAX_NESTING = 64
_TOO_DEEP = f"it is nested over {MAX_NESTING} deep"
_to_text = json.JSONEncoder(ensure_ascii=False).encode


def read_json_lines(path: Path) -> Rows:
    return _rows_of_lines(path, read_text(path))


def read_json(path: Path) -> Rows:
    """A list of objects, an object that holds only such a list, or JSON Lines under another name."""
    text = read_text(path)
    first, _, rest = text.strip().partition("\n")
    is_json_lines = first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip().startswith("{")
    if is_json_lines or not first:
        return _rows_of_lines(path, text)
    content = _parse(path, text, first_line=1)
    if isinstance(content, dict) and len(content) == 1:
        (content,) = content.values()
    if not isinstance(content, list):
        keys = f", but an object with the keys {list(content)!s:.100}" if isinstance(content, dict) else ""
        raise InputError(
            f"{path} is not a list of objects{keys}. Write [{{...}}, {{...}}], or one object a line."
        )
    return _rows_of_list(path, content)


def check_nesting(row: Any) -> None:
    level = [row]
    for _ in range(MAX_NESTING):
        children: list[Any] = []
        for container in level:
            children += container.values() if isinstance(container, dict) else container
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return
    raise ValueError(_TOO_DEEP)


def _rows_of_lines(path: Path, text: str) -> Rows:
    # Not splitlines(): that also breaks at characters that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), start=1):
        line = line.strip()
        if not line:
            continue
        row = _parse(path, line, first_line=number)
        has_surrogate_escapes = "\\ud" in line or "\\uD" in line
        try:
            _check_row(row, _to_text(row) if has_surrogate_escapes else line)
        except (ValueError, RecursionError) as error:
            raise _bad_row(f"{path}, line {number}", error) from None
        yield number, row


def _rows_of_list(path: Path, rows: list[Any]) -> Rows:
    for number, row in enumerate(rows, start=1):
        try:
            _check_row(row, _to_text(row))
        except (ValueError, RecursionError) as error:
            raise _bad_row(f"{path}, row {number}", error) from None
        yield number, row


def _parse(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON "
            f"({error.msg} at column {error.colno}). "
            "Write one object a line in a .jsonl file, or a list of objects in a .json file."
        ) from None
    except (ValueError, RecursionError) as error:  # a number of too many digits, or endless nesting
        where = f"{path}" if "\n" in text.strip() else f"{path}, line {first_line}"
        raise _bad_row(where, error) from None


def _check_row(row: Any, text: str) -> None:
    """`text` is the row as JSON, with any surrogates unescaped."""
    if not isinstance(row, dict):
        raise ValueError(f"found a {type(row).__name__}, and each row must be an object")
    if len(text) > MAX_ROW_CHARACTERS:
        raise ValueError(f"the row is over {MAX_ROW_CHARACTERS:,} characters")
    if text.count("{") + text.count("[") > MAX_NESTING:
        check_nesting(row)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("a \\u escape is half of a surrogate pair") from None


def _bad_row(where: str, error: ValueError | RecursionError) -> InputError:
    reason = _TOO_DEEP if isinstance(error, RecursionError) else error
    return InputError(f"{where}: {reason}. Fix or delete it.")
