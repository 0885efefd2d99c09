"""Finds a row's values by a column's name in any letter case, or by a dotted path."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from freewheel.errors import InputError, suggest

_ABSENT = object()


def column(row: Mapping[str, Any], name: str, default: Any = None) -> Any:
    """The column of exactly that name, or else the one that differs from it only in case."""
    if name in row:
        return row[name]
    matches = [key for key in row if key.casefold() == name.casefold()]
    if len(matches) > 1:
        raise InputError(f"both '{matches[0]}' and '{matches[1]}' could be the column '{name}'. Rename one")
    return row[matches[0]] if matches else default


def is_blank(value: Any) -> bool:
    """NaN is how pandas saves a missing value."""
    return value is None or (isinstance(value, float) and math.isnan(value)) or not str(value).strip()


def with_columns(
    rows: Iterable[dict[str, Any]], paths: Mapping[str, str], origin: str
) -> Iterator[dict[str, Any]]:
    """Gives each row the fields of `paths`, and keeps its own. A row may lack a path, but not every row."""
    if not paths:
        yield from rows
        return
    unseen = dict(paths)
    first = None
    for row in rows:
        first = first or row
        fields = {field: _value_at(row, path) for field, path in paths.items()}
        for field in [field for field, value in fields.items() if value is not _ABSENT]:
            unseen.pop(field, None)
        yield {key: value for key, value in (row | fields).items() if value is not _ABSENT}
    if first and unseen:
        field, path = next(iter(unseen.items()))
        raise InputError(
            f"columns.{field}: {origin} has no column '{path}'. {suggest(path, _paths_in(first))}"
        )


def _value_at(value: Any, path: str) -> Any:
    """A name may itself hold dots. In a list, a number picks one item, and a name is taken from each."""
    name, _, rest = path.partition(".")
    if isinstance(value, Mapping):
        whole = column(value, path, _ABSENT)
        return _value_at(column(value, name), rest) if whole is _ABSENT and rest else whole
    if not isinstance(value, list):
        return _ABSENT
    if not name.removeprefix("-").isdecimal():
        found = [_value_at(item, path) for item in value]
        return [result for result in found if result is not _ABSENT] or _ABSENT
    if not -len(value) <= int(name) < len(value):
        return _ABSENT
    return _value_at(value[int(name)], rest) if rest else value[int(name)]


def _paths_in(row: Mapping[str, Any]) -> Iterator[str]:
    for name, value in row.items():
        yield name
        if isinstance(value, Mapping):
            yield from (f"{name}.{inner}" for inner in _paths_in(value))
