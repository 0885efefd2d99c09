"""Refuses the rows of a spreadsheet that are no tasks: units under the header, and totals at the end."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from freewheel.errors import InputError

_NUMBER = re.compile(r"\W{0,2}\d[\d.,' \xa0]*(?:[eE][-+]?\d+)? ?[%€]?")
_TOTAL = re.compile(
    r"(?i)(?:(?:grand |sub-?)?tota(?:ls?|le|al|ux)|sum(?:me|ma|a)?|average|mean|gesamt\w*|итого|всего|"
    r"合计|合計|总计|總計|합계)(?: [^\W\d]+){0,2}(?:[^\w?]|\d|rows|tasks|questions)*"
)
_IN_BRACKETS = re.compile(r"\(.{1,20}\)|\[[^,'\"]{1,20}\]")
_KIND_OF_VALUE = re.compile(r"(?i)-*|n/a|units?|id|text|str(?:ing)?|int(?:eger)?|float|number|date")
_UNIT = re.compile(r"[^\s\d?.][^\s?.]{0,9}")
ADVICE = "Delete it. If it is a task, move it to the middle of the file."


def refuse_summary_rows(path: Path, rows: Sequence[tuple[int, dict[str, str]]]) -> None:
    if len(rows) < 2 or len(rows[0][1]) < 2:
        return
    cells = [row for _, row in rows]
    if _holds_units(cells[0], cells[1:]):
        raise InputError(f"{path}, line {rows[0][0]}: this looks like a row of units, not a task. {ADVICE}")
    if _holds_totals(cells[-1], cells[:-1]):
        raise InputError(f"{path}, line {rows[-1][0]}: this looks like a row of totals, not a task. {ADVICE}")


def _holds_units(first: dict[str, str], below: list[dict[str, str]]) -> bool:
    """Each cell is blank, in brackets or a type's name, or is one short word above a column of numbers."""
    for name, cell in first.items():
        cell = cell.strip()
        if not (_is_unit(cell, [row[name] for row in below]) or _KIND_OF_VALUE.fullmatch(cell)):
            return False
    return True


def _is_unit(cell: str, column: list[str]) -> bool:
    if _IN_BRACKETS.fullmatch(cell) and not any(map(_IN_BRACKETS.fullmatch, column)):
        return True
    return bool(_UNIT.fullmatch(cell)) and all(map(_is_number, column))


def _holds_totals(last: dict[str, str], above: list[dict[str, str]]) -> bool:
    """Whether the last row is a row of totals.

    Such a row has only numbers beside a label such as Total score, or beside blanks if one number is its
    column's sum.
    """
    numbers = [name for name, cell in last.items() if _is_number(cell)]
    labels = [cell.strip() for name, cell in last.items() if name not in numbers and cell.strip()]
    if labels:
        return all(map(_TOTAL.fullmatch, labels))

    def column(name: str) -> list[str]:
        return [row[name] for row in above]

    # A column that other rows leave blank too, such as one of notes, tells nothing.
    has_gap = any(all(map(str.strip, column(name))) for name in last if name not in numbers)
    return has_gap and any(_is_sum(last[name], column(name)) for name in numbers)


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def _is_sum(total: str, parts: list[str]) -> bool:
    try:
        return len(parts) > 1 and math.isclose(float(total), sum(map(float, parts)))
    except ValueError:
        return False
