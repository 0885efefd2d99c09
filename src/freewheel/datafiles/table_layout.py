"""Finds the header and the delimiter of a CSV or TSV file, which spreadsheets often save below a title."""

import csv
import re
from dataclasses import dataclass

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"
"""The delimiter for a file of one column: a character that no text holds."""
SAMPLE_CHARACTERS = 4096
MAX_TITLE_ROWS = 8
_LINE = re.compile(r'^(?:"(?:[^"]|"")*+")?.*', re.MULTILINE)
"""A line, or several if its first cell is quoted and holds line breaks."""
_COMMON_NAME = re.compile(r"(?i)(id|question|answer|prompt|problem|query|input|text|passage)s?")
_IDENTIFIER = re.compile(r"[a-z][a-z\d]*([_.]\w+)*")
_SPLIT_TEXT = re.compile(r"[=!]|\?.|^\s|\s$|^[^(]*\)|\([^)]*$")
"""Signs of a sentence or a formula that was split at a delimiter."""


@dataclass(frozen=True)
class Layout:
    """What `csv.reader` has to be told about a file."""

    start: int
    """The offset at which the header begins, below any titles."""
    delimiter: str


def find_layout(text: str) -> Layout:
    """The header is the first line that names several columns, with a row of several cells below it."""
    lines = [line for line in _LINE.finditer(text, 0, 2**16) if line[0].strip(f"{DELIMITERS} ")]
    allowed = DELIMITERS
    if lines and re.fullmatch(r"(?i)sep=.", lines[0][0]):  # Excel's hint
        hint = lines.pop(0)
        allowed = hint[0][-1]
    if not lines:
        return Layout(len(text), NO_DELIMITER)
    top = lines[0]
    for line in lines[: MAX_TITLE_ROWS + 1]:
        below = text[line.end() : line.end() + 2**20].lstrip("\n")
        delimiter = _find_delimiter(line[0], below, allowed)
        names = next(csv.reader([line[0]], delimiter=delimiter))
        has_several_columns = "".join(names[1:]).strip() and (not below or delimiter in below)
        if has_several_columns:
            if line is top or _is_title(top[0], names, delimiter):
                return Layout(line.start(), delimiter)
            break
    return Layout(top.start(), _find_delimiter(top[0], "", allowed))


def count_common_names(cells: list[str]) -> int:
    """How many cells are a usual name for a column of tasks, such as `question`."""
    return sum(bool(_COMMON_NAME.fullmatch(cell.strip())) for cell in cells)


def _is_title(top: str, names: list[str], delimiter: str) -> bool:
    """If not, `top` names the file's only column, and `names` is a value that holds the delimiter."""
    top = top.strip(' "')
    common = count_common_names(names)
    if _COMMON_NAME.fullmatch(top):
        return common > 1 or (common == 1 and not any(" " in name for name in names))
    if common:
        return True
    if delimiter == "|" and all(len(name) < 2 for name in names):  # as in x|y
        return False
    if _IDENTIFIER.fullmatch(top):
        return delimiter != "|" and all(map(_IDENTIFIER.fullmatch, names))
    return not any(map(_SPLIT_TEXT.search, names))


def _find_delimiter(header: str, below: str, allowed: str) -> str:
    present = [delimiter for delimiter in allowed if delimiter in header]
    if len(present) < 2:
        return present[0] if present else NO_DELIMITER
    sample = f"{header}\n{below}"[:SAMPLE_CHARACTERS]
    try:
        return csv.Sniffer().sniff(sample, "".join(present)).delimiter
    except csv.Error:  # the rows fit none of them, and reading will name the first row that differs
        return max(present, key=header.count)
