"""A training run, new, resumed or forked, from its recipe to its summary."""

import json
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from freewheel.commands.train.attempts import Attempts
from freewheel.commands.train.prepare import prepare_run
from freewheel.commands.train.run_folder import create_run, reopen_run, store_inputs
from freewheel.config.overrides import Overrides
from freewheel.config.recipe import Recipe
from freewheel.config.resuming import load_resumed
from freewheel.config.stored import dump_recipe
from freewheel.errors import InputError
from freewheel.monitoring.progress import Progress
from freewheel.monitoring.summary import DISK_ERRORS, explain_disk_error
from freewheel.monitoring.watchdog import LoopGuard
from freewheel.monitoring.webhook import Webhook
from freewheel.output import unfailing_output
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.interrupts import run_interruptibly
from freewheel.runtime.worker import WorkerDied
from freewheel.startup.pinned_model import as_trained, needs_the_hub, pin_revision
from freewheel.startup.starting_model import gets_warm_start
from freewheel.startup.warm_start_validation import keep_losses
from freewheel.store.files import locked
from freewheel.store.folder import RunFolder
from freewheel.store.run_store import RunStore
from freewheel.trackers.relays import chosen_trackers, relaying


def run_training(recipe: Recipe) -> dict[str, Any]:
    assert recipe.run.dir is not None
    folder = RunFolder(Path(recipe.run.dir))
    folder.check_unused()
    if recipe.run.steps == 0 and not gets_warm_start(recipe):
        raise InputError(
            "run.steps is 0, which runs only the warm start. Add [warm_start], with on_checkpoints = true "
            "if the model comes from a run, or raise run.steps."
        )
    with unfailing_output(), ExitStack() as until_exit:
        return train_in(pin_revision(recipe), folder, None, until_exit)


def resume_training(path: Path, overrides: Overrides) -> dict[str, Any]:
    folder = RunFolder.existing(path.absolute())
    with unfailing_output(), ExitStack() as until_exit:
        until_exit.enter_context(locked(folder.path))
        recipe = load_resumed(folder.recipe, overrides)
        steps = recipe.run.steps
        summary = _read_summary(folder)
        if summary.get("status") == "finished" and summary.get("steps") == steps:
            Progress(0).say(f"{path} has finished its {steps} steps. For more, raise run.steps.")
            return summary | {"dir": str(folder.path)}
        try:
            resumed = until_exit.enter_context(closing(RunStore(folder)))
        except DISK_ERRORS as error:
            raise explain_disk_error(error, folder) from None
        if resumed.steps.recorded > steps:
            raise InputError(f"run.steps is {steps}, but {path} has reached step {resumed.steps.recorded}.")
        recipe = as_trained(recipe, folder)
        if needs_the_hub(recipe):
            recipe = pin_revision(recipe)
        return train_in(recipe, folder, resumed, until_exit)


def train_in(
    recipe: Recipe,
    folder: RunFolder,
    resumed: RunStore | None,
    until_exit: ExitStack,
    is_new_fork: bool = False,
) -> dict[str, Any]:
    """`until_exit` is closed after every worker has gone, so it holds the folder's lock."""
    guard = until_exit.enter_context(LoopGuard())
    try:
        return run_interruptibly(_prepare_and_train(recipe, folder, resumed, until_exit, guard, is_new_fork))
    except DISK_ERRORS as error:
        raise explain_disk_error(error, folder) from None


async def _prepare_and_train(
    recipe: Recipe,
    folder: RunFolder,
    resumed: RunStore | None,
    until_exit: ExitStack,
    guard: LoopGuard,
    is_new_fork: bool,
) -> dict[str, Any]:
    recipe_text = dump_recipe(recipe)
    trackers = chosen_trackers(recipe.trackers)
    async with AsyncExitStack() as cleanup:
        progress = Progress(recipe.run.steps)
        if resumed:
            resumed.journal.on_event.append(progress.on_event)
        context, findings = await prepare_run(recipe, resumed, progress, cleanup)
        workers = await context.start_workers()

        # What the workers refuse must neither use up a new folder nor replace an old one's recipe.
        workers_loaded = run_concurrently(*(worker.ping() for worker in workers.all))
        if resumed and not is_new_fork:
            with suppress(WorkerDied):  # in a run that exists, a death is a restart
                await workers_loaded
            run_store = resumed
            reopen_run(run_store, recipe, recipe_text)
        else:
            await workers_loaded
            run_store = resumed or create_run(folder, recipe, recipe_text, until_exit)
            if not resumed:
                run_store.journal.on_event.append(progress.on_event)
                validation = keep_losses(context.model.folder, run_store)
                if validation:
                    progress.say(validation, "bold")
            progress.say(f"Run folder: {folder.path}")
        progress.on_folder(folder.path)
        await store_inputs(run_store, context)

        journal = run_store.journal
        journal.on_metrics.append(progress.on_metrics)
        if recipe.health.webhook:
            webhook = Webhook(
                recipe.health.webhook, str(folder.path), partial(journal.event, "webhook_failed")
            )
            await cleanup.enter_async_context(webhook)
            journal.on_event.append(webhook.send)
        await cleanup.enter_async_context(
            relaying(trackers, folder, partial(journal.event, "tracker_failed"))
        )
        for finding in findings:
            journal.event("check", str(finding))

        try:
            summary = await Attempts(context, workers, run_store, guard).run()
            progress.on_summary(summary)
            return summary
        finally:
            written = _read_summary(folder)
            if "export" in written:
                progress.on_export_advice(written["export"])


def _read_summary(folder: RunFolder) -> dict[str, Any]:
    """Empty if there is none to read, as after a crash or on a full disk."""
    try:
        summary: dict[str, Any] = json.loads(folder.summary.read_bytes())
    except (OSError, ValueError):
        return {}
    return summary
