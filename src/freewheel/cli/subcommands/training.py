"""`init`, `train`, `resume` and `fork`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import freewheel
from freewheel.cli.subcommands.arguments import OverridesArgument, RecipeArgument, RunArgument, StepOption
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


def fork(
    run: RunArgument,
    new: Annotated[Path, typer.Argument(help="The folder of the new run.")],
    overrides: OverridesArgument = None,
    step: StepOption = None,
) -> None:
    """Train a new run on from a checkpoint of another, with its optimiser state."""
    with _stoppable():
        freewheel.fork(run, new, overrides or (), step=step)


@contextmanager
def _stoppable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise RunError("The run was stopped before its last step.") from None
