"""Gives a fork its own copy of every model that it loads from this machine."""

import shutil
from dataclasses import replace
from pathlib import Path

from freewheel.config.recipe import Recipe
from freewheel.config.sections.model import TINY, TINY_MOE, ModelSettings
from freewheel.errors import InputError
from freewheel.model.folder import BASE_FOLDER, POLICY_FILES, base_of, copy_files, find_model
from freewheel.monitoring.stored_health import read_health
from freewheel.startup.pinned_model import PinnedModel
from freewheel.startup.starting_model import kept_start
from freewheel.store.checkpoints import keep_checkpoint
from freewheel.store.folder import RunFolder

REFERENCE_FOLDER = "reference"


def copy_checkpoints(parent: RunFolder, fork: RunFolder, recipe: Recipe, step: int) -> None:
    """The fork must have its metrics, which say whether it starts in a collapse that it will roll back."""
    steps = {step}
    monitor, retention = read_health(fork, recipe)
    if monitor.collapse is not None:
        target = retention.rollback_target([kept for kept in parent.checkpoints.steps() if kept <= step])
        if target is not None:
            steps.add(target)
    for copied in steps:
        with keep_checkpoint(parent.checkpoints.path(copied)) as checkpoint:
            shutil.copytree(checkpoint, fork.checkpoints.path(copied))


def copy_fixed_models(parent: RunFolder, fork: RunFolder, stored: Recipe, recipe: Recipe) -> Recipe:
    """Copy the starting model and the reference. Returns the recipe, which then names the copy."""
    start = _starting_model(parent, stored, recipe.model) if recipe.needs_starting_model else None
    if start:
        _copy_model(start, fork.path / BASE_FOLDER, "model.name")
    pinned = PinnedModel.read(parent, stored)
    reference = recipe.algorithm.reference
    if reference != stored.algorithm.reference:
        pinned = replace(pinned, reference_revision="")
    pinned.write(fork)
    if reference is None or not Path(reference).is_absolute():
        return recipe
    _copy_model(Path(reference), fork.path / REFERENCE_FOLDER, "algorithm.reference")
    own_reference = str(Path(str(recipe.run.dir), REFERENCE_FOLDER))
    algorithm = recipe.algorithm.model_copy(update={"reference": own_reference})
    forked = recipe.model_copy(update={"algorithm": algorithm})
    forked._variables = recipe._variables.copy()
    forked._variables.pop(("algorithm", "reference"), None)
    return forked


def _starting_model(parent: RunFolder, stored: Recipe, model: ModelSettings) -> Path | None:
    """The weights that the parent started from. None if they are on the hub."""
    kept = kept_start(parent)
    if kept:
        return kept
    was_built = stored.warm_start is not None or model.name in (TINY, TINY_MOE)
    if stored.needs_starting_model or not was_built:
        return None if model.is_on_hub else Path(model.name)
    if 0 not in parent.checkpoints.steps():
        raise InputError(
            f"A KL term needs a reference, and {parent.path} no longer has the model that it started from. "
            "Set algorithm.reference, for example to the folder of one of its checkpoints."
        )
    return parent.checkpoints.find(0)


def _copy_model(origin: Path, destination: Path, key: str) -> None:
    with keep_checkpoint(find_model(str(origin), key=key)):
        if base_of(origin, key):
            raise InputError(
                f"{key}: a fork keeps a copy of this model, but {origin} holds only LoRA adapters. "
                "Merge them with `freewheel export RUN OUT --merge`, and set algorithm.reference to OUT."
            )
        destination.mkdir()
        copy_files(POLICY_FILES, origin, destination)
