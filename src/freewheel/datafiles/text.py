"""Reads a text file, however its editor saved it."""

import json
from pathlib import Path

from freewheel.errors import InputError

MAX_FILE_BYTES = 4 * 2**30


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over {MAX_FILE_BYTES >> 30} GB. Split it, or use a part of it.")
        content = path.read_bytes()
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Paths in a recipe are relative to the recipe.") from None
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.") from None
    try:
        text = content.decode(json.detect_encoding(content))  # Windows programs often save UTF-16
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
