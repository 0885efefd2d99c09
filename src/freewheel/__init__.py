"""Freewheel trains tool-using language models with asynchronous reinforcement learning.

This module is the public API. To write an environment, start at `envs/env.py`. To follow a run, start at
`commands/train/run.py`, and then `controller/train_loop.py`.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from freewheel.envs.env import Env, ToolError, tool
from freewheel.errors import InputError, RunError, Unscored
from freewheel.gateway.endpoint import Endpoint
from freewheel.records import Episode, Task

__all__ = [
    "Endpoint",
    "Env",
    "Episode",
    "InputError",
    "RunError",
    "Task",
    "ToolError",
    "Unscored",
    "fork",
    "resume",
    "tool",
    "train",
]


def train(
    recipe: str | os.PathLike[str], overrides: Sequence[str] | Mapping[str, Any] = ()
) -> dict[str, Any]:
    """Train as `freewheel train` does, and return the run's summary.

    Args:
        recipe: A recipe file, or the name of a built-in recipe.
        overrides: Strings such as `"trainer.lr=3e-6"`, or a mapping such as `{"trainer.lr": 3e-6}`.

    Raises:
        InputError: The recipe, or something it names, is wrong.
        RunError: The run started but failed. Its folder holds the summary.
    """
    # Imported late, so that an environment's `import freewheel` stays quick.
    from freewheel.commands.train.run import run_training
    from freewheel.config.loading import load_recipe

    return run_training(load_recipe(recipe, overrides))


def resume(run: str | os.PathLike[str], overrides: Sequence[str] | Mapping[str, Any] = ()) -> dict[str, Any]:
    """Continue a run as `freewheel resume` does. It returns and raises as `train` does.

    Args:
        run: The run's folder.
        overrides: Changes to the run's recipe, such as `{"run.steps": 300}`.
    """
    from freewheel.commands.train.run import resume_training

    return resume_training(Path(run), overrides)


def fork(
    run: str | os.PathLike[str],
    new: str | os.PathLike[str],
    overrides: Sequence[str] | Mapping[str, Any] = (),
    *,
    step: int | None = None,
) -> dict[str, Any]:
    """Train a new run on from a checkpoint, as `freewheel fork` does. It returns and raises as `train` does.

    Args:
        run: The folder of the run to fork.
        new: The folder of the new run.
        overrides: Changes to the run's recipe, such as `{"trainer.lr": 1e-6}`.
        step: The checkpoint's step. The default is the best healthy one.
    """
    from freewheel.commands.fork.run import fork_run

    return fork_run(Path(run), Path(new), step, overrides)
