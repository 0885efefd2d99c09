"""Reads users' text and JSON Lines files, however their editor saved them."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from freewheel.errors import InputError


def read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Paths in a recipe are relative to the recipe.") from None
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.") from None
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row with its place, such as `train.jsonl, line 3`, for error messages."""
    # Not splitlines(): that also breaks at characters that JSON allows inside a string.
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            row = json.loads(line)
            if "\\ud" in line or "\\uD" in line:
                json.dumps(row, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise InputError(f"{place}: a \\u escape is half of a surrogate pair. Mend or drop it.") from None
        except (ValueError, RecursionError) as error:
            reason = (
                f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            )
            raise InputError(f"{place}: not valid JSON ({reason}). Write one JSON object a line.") from None
        if not isinstance(row, dict):
            raise InputError(f"{place}: found a {type(row).__name__}. Write one JSON object a line.")
        yield place, row
