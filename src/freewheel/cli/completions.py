"""What the shell offers at Tab, beside commands and options. With no offer, it completes file names."""

import glob
from collections.abc import Iterator
from typing import Any, get_args, get_origin


def complete_recipe(incomplete: str) -> list[str]:
    """Built-in recipes, unless a file matches, which an offer would hide."""
    from freewheel.config.loading import BUILT_IN

    if glob.glob(f"{glob.escape(incomplete)}*"):
        return []
    return sorted(file.stem for file in BUILT_IN.glob("*.toml") if file.stem.startswith(incomplete))


def complete_override(incomplete: str) -> list[str]:
    from freewheel.config.recipe import Recipe

    return [f"{key}=" for key in _keys(Recipe, [], incomplete.split(".")) if key.startswith(incomplete)]


def _keys(annotation: Any, path: list[str], typed: list[str]) -> Iterator[str]:
    """An entry of a list is selected as the user has typed it, or else by 0."""
    table = next(
        (kind for kind in (annotation, *get_args(annotation)) if hasattr(kind, "model_fields")), None
    )
    if table is None:
        yield ".".join(path)
        return
    if get_origin(annotation) is list:
        is_selected = len(typed) > len(path) + 1
        path = [*path, typed[len(path)] if is_selected else "0"]
    for name, field in table.model_fields.items():
        yield from _keys(field.annotation, [*path, name], typed)
