"""From a file or a built-in's name, and overrides, to a validated recipe with absolute paths."""

import copy
import os
import time
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from freewheel.config import variables
from freewheel.config.call_limits import check_call_limits
from freewheel.config.inheritance import drop_inherited, inherit, name_entries
from freewheel.config.metric_names import check_best_metric
from freewheel.config.overrides import Overrides, apply_overrides
from freewheel.config.paths import anchor_paths
from freewheel.config.recipe import Recipe
from freewheel.config.sharing import secrets_of
from freewheel.config.stored import RESOLVED_HEADER, find_modules, follow_project, parse_stored
from freewheel.config.temperatures import check_temperatures, written_temperatures
from freewheel.config.validation_errors import explain
from freewheel.datafiles.text import read_text
from freewheel.errors import InputError, suggest
from freewheel.redaction import KNOWN

BUILT_IN = Path(__file__).parent.parent / "recipes"


def load_recipe(
    reference: str | os.PathLike[str], overrides: Overrides = (), *, runs_episodes: bool = True
) -> Recipe:
    """With `runs_episodes=False`, only the variables of `[model]` must be set."""
    path = _locate(os.fspath(reference))
    text = read_text(path)
    try:
        table = _parse(text, path.absolute().parent)
        is_stored = (path.parent / "episodes.db").is_file()
        return recipe_from_table(
            table, overrides, path.stem, runs_episodes=runs_episodes, is_stored=is_stored
        )
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{reference} is not valid TOML: {error}.") from None
    except InputError as error:
        raise InputError(KNOWN.hide(f"{reference}: {error}")) from None


def recipe_from_table(
    table: dict[str, Any],
    overrides: Overrides,
    name: str,
    *,
    runs_episodes: bool = True,
    is_stored: bool = False,
) -> Recipe:
    """`name` is for the run's folder. A recipe that `is_stored` in a run is checked less strictly."""
    model = copy.copy(table.get("model"))
    checkpoint = copy.copy(table.get("checkpoint"))
    stored_temperatures = written_temperatures(table) if is_stored else []
    apply_overrides(table, overrides)
    table = variables.expand(table)
    _forget_revision(model, table.get("model"))
    variables.require(table, None if runs_episodes else ("model",))
    name_entries(table)
    # What is still relative came from an override, and so from the user's shell.
    anchor_paths(table, Path.cwd())
    inherit(table)
    if table.get("warm_start") is False:  # the one way for an override to take a section away
        del table["warm_start"]
    run = table.setdefault("run", {})
    if isinstance(run, dict):
        run.setdefault("dir", _fresh_run_dir(name))
    recipe = _validate(table)
    check_temperatures(recipe, allowed=stored_temperatures)
    if not is_stored:
        check_call_limits(recipe)
    # A run must open whatever its stored recipe names. Its usual reward then ranks the checkpoints.
    is_as_written = isinstance(checkpoint, dict) and recipe.checkpoint.best == checkpoint.get("best")
    if not (is_as_written and is_stored):
        check_best_metric(recipe)
    return recipe


def _parse(text: str, folder: Path) -> dict[str, Any]:
    table = variables.expand(parse_stored(text))
    name_entries(table)
    if text.startswith(RESOLVED_HEADER):
        follow_project(table, folder)
        find_modules(table, folder)
        drop_inherited(table)
    anchor_paths(table, folder)
    return table


def _validate(table: dict[str, Any]) -> Recipe:
    references = variables.references(table)
    KNOWN.add(secrets_of(variables.as_written(table, references)))
    try:
        recipe = Recipe.model_validate(variables.as_plain(table))
    except ValidationError as error:
        raise InputError(explain(error, Recipe, table)) from None
    recipe._variables = references
    return recipe


def _forget_revision(before: Any, after: Any) -> None:
    """A file's revision is of the file's model, and not of one that an override names."""
    if not (isinstance(before, dict) and isinstance(after, dict) and before.get("revision")):
        return
    if after.get("name") != before.get("name") and after.get("revision") == before["revision"]:
        after["revision"] = ""


def _locate(reference: str) -> Path:
    built_in = {path.stem: path for path in BUILT_IN.glob("*.toml")}
    path = Path(reference).expanduser()
    if path.is_file():
        return path
    if reference in built_in:
        return built_in[reference]
    if (path / "recipe.toml").is_file():
        return path / "recipe.toml"
    nearby = [str(file) for file in path.parent.glob("*.toml") if file.name != "pyproject.toml"]
    raise InputError(
        f"There is no recipe file or built-in recipe '{reference}'. "
        f"{suggest(reference, [*built_in, *nearby])}"
    )


def _fresh_run_dir(name: str) -> str:
    """Runs that start in the same second, on any machine, differ in the random part."""
    return str(Path.cwd() / "runs" / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}")
