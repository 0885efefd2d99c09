"""Any string of a recipe can be `"$NAME"`, which stands for that environment variable."""

import os
import re
from typing import Any

from freewheel.config.sharing import VARIABLE, Location, is_private, map_values, values_of
from freewheel.errors import InputError

_NEEDS_ESCAPE = re.compile(r"\$+[A-Za-z_]\w*")


class Expanded(str):
    """A string that has been expanded, and must not be again."""

    variable = ""


class Unset(Expanded):
    """In place of a variable's value. An override may yet replace it."""


def expand(table: dict[str, Any]) -> dict[str, Any]:
    def expanded(location: Location, value: Any) -> Any:
        if not isinstance(value, str) or isinstance(value, Expanded) or not _NEEDS_ESCAPE.fullmatch(value):
            return value
        if not VARIABLE.fullmatch(value):
            return Expanded(value[1:])
        found = os.environ.get(value[1:])
        result = Expanded(found) if found else Unset(_placeholder(location, value))
        result.variable = value[1:]
        return result

    return dict(map_values(table, expanded))


def require(table: dict[str, Any], sections: tuple[str, ...] | None) -> None:
    """Refuse an unset variable in these sections, or with None in any."""
    for location, value in values_of(table):
        if isinstance(value, Unset) and (sections is None or location[0] in sections):
            name = value.variable
            wanted = "a URL" if _is_url(location) else "its value"
            raise InputError(
                f"{'.'.join(map(str, location))}: the variable {name} must hold {wanted}, and is not set. "
                f'Export it, or write "$${name}" for the text ${name}.'
            )


def references(table: dict[str, Any]) -> dict[Location, str]:
    """Which variable each private setting came from. Other settings are stored with their values."""
    return {
        location: value.variable
        for location, value in values_of(table)
        if isinstance(value, Expanded) and value.variable and is_private(location)
    }


def as_plain(table: dict[str, Any]) -> dict[str, Any]:
    return dict(map_values(table, lambda _, value: str(value) if isinstance(value, Expanded) else value))


def as_written(table: dict[str, Any], variables: dict[Location, str]) -> dict[str, Any]:
    """The opposite of `expand`."""

    def written(location: Location, value: Any) -> Any:
        if location in variables:
            return f"${variables[location]}"
        return f"${value}" if isinstance(value, str) and _NEEDS_ESCAPE.fullmatch(value) else value

    return dict(map_values(table, written))


def _is_url(location: Location) -> bool:
    return bool({"url", "urls", "webhook"} & {*location})


def _placeholder(location: Location, reference: str) -> str:
    """A value that the setting accepts, for the commands that never use it."""
    if _is_url(location):
        return f"http://{reference[1:]}.invalid"
    return "auto" if location == ("cluster", "address") else reference
