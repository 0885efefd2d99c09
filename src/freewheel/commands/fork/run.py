"""Checks a fork's settings, writes its folder, and trains it."""

import shutil
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from freewheel.commands.fork.history import copy_logs, copy_place_in_tasks
from freewheel.commands.fork.models import copy_checkpoints, copy_fixed_models
from freewheel.commands.train.run import train_in
from freewheel.config.loading import load_recipe
from freewheel.config.overrides import Overrides
from freewheel.config.recipe import Recipe
from freewheel.config.resuming import describe_changes, load_forked
from freewheel.config.sharing import has_private_settings
from freewheel.config.stored import dump_recipe, written_table
from freewheel.errors import InputError, RunError
from freewheel.monitoring.progress import Progress
from freewheel.monitoring.stored_health import choose_checkpoint
from freewheel.output import unfailing_output
from freewheel.startup.pinned_model import as_trained, needs_the_hub, pin_revision
from freewheel.store.checkpoints import keep_checkpoint
from freewheel.store.files import atomic_folder, locked, write_json, write_text
from freewheel.store.folder import RunFolder
from freewheel.store.format import FORMAT
from freewheel.store.run_store import RunStore


def fork_run(run: Path, new: Path, step: int | None, overrides: Overrides) -> dict[str, Any]:
    folder = RunFolder(new.absolute())
    with unfailing_output(), ExitStack() as until_exit:
        recipe = create_fork(RunFolder.existing(run.absolute()), folder, step, overrides)
        until_exit.enter_context(locked(folder.path))
        run_store = until_exit.enter_context(closing(RunStore(folder)))
        first_step = run_store.steps.done
        try:
            return train_in(recipe, folder, run_store, until_exit, is_new_fork=True)
        except (InputError, RunError):
            # As with `train`, a refused setting doesn't use up the folder. It holds only copies so far.
            if not (run_store.ledger.started or folder.summary.exists() or run_store.steps.done > first_step):
                until_exit.close()
                shutil.rmtree(folder.path)
            raise


def create_fork(parent: RunFolder, folder: RunFolder, step: int | None, overrides: Overrides) -> Recipe:
    """Write a run folder that needs nothing in `parent`, which may still be training. Returns its recipe."""
    _check_destination(parent, folder)
    choice = choose_checkpoint(parent, step)
    stored = load_recipe(parent.recipe, runs_episodes=False)
    recipe = load_forked(parent.recipe, overrides, folder.path)
    changes = describe_changes(stored, recipe)
    progress = Progress(0)
    with keep_checkpoint(parent.checkpoints.path(choice.step)):
        parent.checkpoints.find(choice.step)
        if recipe.run.steps <= choice.step:
            raise InputError(
                f"run.steps is {recipe.run.steps}, so a fork from step {choice.step} has no step to take. "
                f"Add run.steps={choice.step + 100}, say, or choose an earlier --step."
            )
        recipe = as_trained(recipe, parent)
        if needs_the_hub(recipe):
            recipe = pin_revision(recipe)
        if choice.reason:
            progress.say(choice.reason)
        try:
            with atomic_folder(folder.path) as partial:
                copy = RunFolder(partial)
                recipe = copy_fixed_models(parent, copy, stored, recipe)
                copy_logs(parent, copy, choice.step)
                copy_checkpoints(parent, copy, recipe, choice.step)
                sentences = [f"Forked from step {choice.step} of {parent.path}.", *changes]
                with closing(RunStore(copy)) as run_store:
                    sentences += copy_place_in_tasks(parent, run_store, stored, recipe)
                    run_store.journal.event("forked", " ".join(sentences), changes=changes)
                    _write_recipe(run_store, recipe)
                write_json(copy.fork, {"format": FORMAT, "parent": str(parent.path), "step": choice.step})
                _check_destination(parent, folder)  # again, since another run may have been quicker
        except OSError as error:
            raise InputError(f"{folder.path} can't be written: {error.strerror or error}.") from None
    progress.say(" ".join(sentences))
    return recipe


def _check_destination(parent: RunFolder, folder: RunFolder) -> None:
    if folder.path.resolve().is_relative_to(parent.path.resolve()):
        raise InputError(f"{folder.path} is inside the run that it forks. Choose a folder outside it.")
    folder.check_unused(key="NEW")
    if folder.path.exists() and any(folder.path.iterdir()):
        raise InputError(f"NEW: {folder.path} is not empty. Choose another folder.")


def _write_recipe(run_store: RunStore, recipe: Recipe) -> None:
    is_private = has_private_settings(written_table(recipe))
    write_text(run_store.folder.recipe, dump_recipe(recipe), private=is_private)
    if is_private:
        run_store.database.make_private()
