"""`init`, `train` and `resume`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import freewheel
from freewheel.cli.subcommands.arguments import OverridesArgument, RecipeArgument, RunArgument
from freewheel.errors import RunError


def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write the files.")]) -> None:
    """Write a working environment, tasks and recipe to start from."""
    from freewheel.cli.starter import write_starter

    write_starter(folder)
    print(
        f"Wrote {folder}. Edit shop.py and the tasks, then:\n\n    freewheel train {folder / 'recipe.toml'}"
    )


def train(recipe: RecipeArgument, overrides: OverridesArgument = None) -> None:
    """Train a model from a recipe."""
    with _stoppable():
        freewheel.train(recipe, overrides or ())


def resume(run: RunArgument, overrides: OverridesArgument = None) -> None:
    """Continue a run that was stopped, crashed or needs more steps."""
    with _stoppable():
        freewheel.resume(run, overrides or ())


@contextmanager
def _stoppable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise RunError("The run was stopped before its last step.") from None
