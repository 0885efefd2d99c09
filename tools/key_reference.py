"""Writes docs/keys.md from the settings. A key's meaning is the docstring under its field."""

import ast
import inspect
import json
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from freewheel.config.inheritance import inherited_limits
from freewheel.config.recipe import Recipe
from freewheel.config.sections.rollout import PlaySettings

PAGE = Path(__file__).parent.parent / "docs" / "keys.md"
INTRODUCTION = """\
<!-- `make keys` writes this page from the docstrings in src/freewheel/recipe/. Edit those. -->

# Recipe keys

Every key of a [recipe](recipes.md). One with no default is optional, unless its meaning says otherwise.
"""
TYPE_NAMES = {bool: "true or false", int: "integer", float: "number", str: "text"}
BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
INHERITED = inherited_limits({})


def render() -> str:
    lines, tables_of = [INTRODUCTION], {}
    # The warm start comes last, so that the keys which it shares stand under [trainer].
    for name, title, model in sorted(sections(), key=lambda section: section[0] == "warm_start"):
        if (same := tables_of.setdefault(model, title)) != title:
            lines += [f"As in `{same}`: the table `{title}`.\n"] if name.count(".") == 1 else []
            continue
        lines.append(f"## `{title}`\n")
        rows, shared = [], {}
        for key, field in model.model_fields.items():
            if _table_in(field.annotation):
                continue
            if issubclass(model, PlaySettings) and key in INHERITED:
                origin = "`[tools]`, with `tool_` in front" if key.startswith("tool_") else "`[rollout]`"
                shared.setdefault(f"To override {origin}", []).append(key)
                continue
            takes = _values(field.annotation, field.metadata)
            row = f"| `{key}` | {takes} | {_default(field)} | {meaning(model, key)} |"
            if (earlier := tables_of.setdefault((_owner(model, key), row), title)) == title:
                rows.append(row)
            else:
                shared.setdefault(f"As in `{earlier}`", []).append(key)
        if rows:
            lines += ["| Key | Takes | Default | Meaning |", "| --- | --- | --- | --- |", *rows, ""]
        lines += [f"{words}: {', '.join(f'`{key}`' for key in keys)}.\n" for words, keys in shared.items()]
    return "\n".join(lines)


def sections(model: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[tuple[str, str, type[BaseModel]]]:
    """Each table's dotted name, its header in TOML, and its settings."""
    for key, field in model.model_fields.items():
        if table := _table_in(field.annotation):
            name = prefix + key
            yield name, f"[[{name}]]" if get_origin(field.annotation) is list else f"[{name}]", table
            yield from sections(table, f"{name}.")


def undescribed() -> list[str]:
    return [
        f"{name}.{key}"
        for name, _, model in sections()
        for key, field in model.model_fields.items()
        if not (meaning(model, key) or _table_in(field.annotation))
        and not (issubclass(model, PlaySettings) and key in INHERITED)
    ]


def meaning(model: type[BaseModel], key: str) -> str:
    """A field that is redeclared without a docstring keeps the one that it had."""
    found = (_docstrings(each).get(key) for each in model.__mro__ if each.__module__.startswith("freewheel"))
    return next(filter(None, found), "")


@cache
def _docstrings(model: type) -> dict[str, str]:
    """pydantic can read them too, but would then parse the source at every start of the command."""
    (definition,) = ast.parse(inspect.getsource(model)).body
    docstrings = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                docstrings[key] = " ".join(text.split()).replace("|", "\\|")
    return docstrings


def _owner(model: type[BaseModel], key: str) -> type:
    return next(each for each in model.__mro__ if key in inspect.get_annotations(each))


def _table_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_table_in, get_args(annotation))), None)


def _values(annotation: Any, limits: list[Any]) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _values(
            arguments[0], [limit for each in arguments[1:] for limit in getattr(each, "metadata", [each])]
        )
    if origin in (Union, UnionType):
        return " or ".join(_values(each, limits) for each in arguments if each is not NoneType)
    if origin is Literal:
        return ", ".join(f"`{json.dumps(each)}`" for each in arguments)
    if origin in (list, dict):
        return "table" if origin is dict else f"list of {_values(arguments[0], [])}"
    bounds = [
        f"{sign} {getattr(limit, name)}"
        for limit in limits
        for name, sign in BOUNDS.items()
        if hasattr(limit, name)
    ]
    return " ".join([TYPE_NAMES[annotation], *([", ".join(bounds)] if bounds else [])])


def _default(field: FieldInfo) -> str:
    if field.is_required() or (default := field.get_default(call_default_factory=True)) is None:
        return ""
    return f"`{json.dumps(default).replace('e-0', 'e-')}`"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
    if missing := undescribed():
        raise SystemExit(f"These keys need a docstring under their field: {', '.join(missing)}")
