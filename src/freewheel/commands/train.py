"""A training run, new or resumed, from checking its inputs to writing its summary."""

import asyncio
import json
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from freewheel.config.loading import load_recipe
from freewheel.config.overrides import Overrides
from freewheel.config.recipe import Recipe
from freewheel.config.resuming import describe_changes, load_resumed
from freewheel.config.sharing import has_private_settings
from freewheel.config.stored import dump_recipe, is_a_copy, is_from_first_release, moved_paths, written_table
from freewheel.controller.attempt import RunAttempt
from freewheel.controller.context import RunContext, Workers, assemble
from freewheel.controller.summary import DISK_ERRORS, describe, explain, record_failure, write_summary
from freewheel.errors import InputError
from freewheel.model.hub import HubModel
from freewheel.monitoring.progress import Progress
from freewheel.monitoring.watchdog import LoopGuard, Stalled
from freewheel.monitoring.webhook import Webhook
from freewheel.output import unfailing_output
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.interrupts import run_interruptibly
from freewheel.runtime.worker import WorkerDied
from freewheel.startup.pinned_model import PinnedModel, as_trained, needs_the_hub, pin_revision
from freewheel.startup.starting_model import keep_start, kept_start
from freewheel.store.files import locked, make_private, write_text
from freewheel.store.folder import RunFolder
from freewheel.store.run_store import RunStore
from freewheel.trackers.relays import chosen_trackers, relaying
from freewheel.workers.restarts import RestartPolicy

INPUTS = "input_contents"


def run_training(recipe: Recipe) -> dict[str, Any]:
    assert recipe.run.dir is not None
    folder = RunFolder(Path(recipe.run.dir))
    folder.check_unused()
    with unfailing_output(), ExitStack() as lasting:
        return _run(pin_revision(recipe), folder, None, lasting)


def resume_training(path: Path, overrides: Overrides) -> dict[str, Any]:
    folder = RunFolder.existing(path.absolute())
    with unfailing_output(), ExitStack() as lasting:
        lasting.enter_context(locked(folder.path))
        recipe = load_resumed(folder.recipe, overrides)
        with suppress(FileNotFoundError, ValueError, KeyError):
            summary: dict[str, Any] = json.loads(folder.summary.read_bytes())
            if (summary["status"], summary["steps"]) == ("finished", recipe.run.steps):
                Progress(0).say(
                    f"{path} has finished its {recipe.run.steps} steps. For more, raise run.steps."
                )
                return summary | {"dir": str(folder.path)}
        try:
            run_store = lasting.enter_context(closing(RunStore(folder)))
        except DISK_ERRORS as error:
            raise explain(error, folder) from None
        if (recorded := run_store.steps.done + bool(run_store.steps.pending)) > recipe.run.steps:
            raise InputError(f"run.steps is {recipe.run.steps}, but {path} has reached step {recorded}.")
        recipe = as_trained(recipe, folder)
        return _run(pin_revision(recipe) if needs_the_hub(recipe) else recipe, folder, run_store, lasting)


def _run(recipe: Recipe, folder: RunFolder, run_store: RunStore | None, lasting: ExitStack) -> dict[str, Any]:
    """`lasting` outlasts every worker, so the folder's lock does too."""
    try:
        return run_interruptibly(
            _prepare_and_train(recipe, folder, run_store, lasting, lasting.enter_context(LoopGuard()))
        )
    except DISK_ERRORS as error:
        raise explain(error, folder) from None


async def _prepare_and_train(
    recipe: Recipe, folder: RunFolder, run_store: RunStore | None, lasting: ExitStack, guard: LoopGuard
) -> dict[str, Any]:
    resolved = dump_recipe(recipe)
    trackers = chosen_trackers(recipe.trackers)
    async with AsyncExitStack() as cleanup:
        progress = Progress(recipe.run.steps)
        if run_store:
            run_store.journal.on_event.append(progress.on_event)
        cast = await assemble(recipe, run_store, progress, cleanup)
        hired = await cast.hire()
        # What the workers refuse must neither use up a new folder nor replace an old one's recipe.
        with suppress(*([WorkerDied] if run_store else [])):  # in a run that exists, a death is a restart
            await run_concurrently(*(worker.ping() for worker in hired.workers))
        if run_store:
            _reopen(run_store, recipe, resolved)
        else:
            run_store = _create(folder, recipe, resolved, lasting)
            run_store.journal.on_event.append(progress.on_event)
            progress.say(f"Run folder: {folder.path}")
        progress.on_folder(folder.path)
        await _secure_inputs(run_store, cast)
        journal = run_store.journal
        journal.on_metrics.append(progress.on_metrics)
        if url := recipe.health.webhook:
            webhook = Webhook(url, str(folder.path), partial(journal.event, "webhook_failed"))
            journal.on_event.append((await cleanup.enter_async_context(webhook)).send)
        await cleanup.enter_async_context(
            relaying(trackers, folder, partial(journal.event, "tracker_failed"))
        )
        for finding in cast.findings:
            journal.event("check", str(finding))
        try:
            summary = await _train(recipe, run_store, cast, hired, guard)
            progress.on_summary(summary)
            return summary
        finally:
            with suppress(OSError, ValueError, KeyError):  # a full disk leaves no summary
                progress.on_export_advice(json.loads(folder.summary.read_bytes())["export"])


def _create(folder: RunFolder, recipe: Recipe, resolved: str, lasting: ExitStack) -> RunStore:
    lasting.enter_context(locked(folder.path))
    folder.check_unused()  # again, since another run may have been quicker
    is_private = has_private_settings(written_table(recipe))
    write_text(folder.recipe, resolved, private=is_private)
    run_store = lasting.enter_context(closing(RunStore(folder)))
    if is_private:
        run_store.database.make_private()
    return run_store


def _reopen(run_store: RunStore, recipe: Recipe, resolved: str) -> None:
    folder = run_store.folder
    stored = load_recipe(folder.recipe, plays=False)
    changes = describe_changes(stored, recipe)
    if moved := moved_paths(folder.path):
        changes.insert(0, f"It has moved with its project, and now uses {', '.join(moved.values())}.")
    if is_a_copy(folder.path):
        (folder.trackers / "wandb.json").unlink(missing_ok=True)  # or it would log into the original's run
    is_private = has_private_settings(written_table(recipe))
    if is_private or has_private_settings(written_table(stored)):
        run_store.database.make_private()
        if is_from_first_release(folder.recipe.read_text(encoding="utf-8")):
            make_private(folder.events)  # it wrote changed settings and whole errors there
    write_text(folder.recipe, resolved, private=is_private)
    folder.summary.unlink(missing_ok=True)
    message = " ".join([f"Resuming {folder.path} after step {run_store.steps.done}.", *changes])
    run_store.journal.event("resumed", message, changes=changes)


async def _secure_inputs(run_store: RunStore, cast: RunContext) -> None:
    """Copy what a replay needs and the cache may lose, and say if any of the rest has changed."""
    reference = (
        HubModel.cached_in(cast.algorithm_inputs.reference) if cast.algorithm_inputs.reference else None
    )
    dtype = cast.manager.known_placement.trainer.dtype
    PinnedModel(dtype, reference.revision if reference else "").write(run_store.folder)
    start = None
    if cast.recipe.needs_starting_model:
        await asyncio.to_thread(keep_start, cast.model, run_store.folder)
        start = None if kept_start(run_store.folder) else cast.model.folder
    found = await asyncio.to_thread(cast.algorithm_inputs.fingerprint, start)
    if run_store.database.note(INPUTS, found) != found:
        message = "A plug-in, the reference or the adapted model has changed, so a replay may not be exact."
        run_store.journal.event("inputs_changed", message)
    run_store.database.set_note(INPUTS, found)


async def _train(
    recipe: Recipe, run_store: RunStore, cast: RunContext, hired: Workers, guard: LoopGuard
) -> dict[str, Any]:
    """Stint after stint, each from what the folder holds, until one ends in anything but a stall."""
    restarts = RestartPolicy(recipe.health.max_restarts, run_store.journal)
    attempt: RunAttempt | None = None

    async def run_attempt() -> None:
        nonlocal attempt
        attempt = RunAttempt(recipe, run_store, cast, hired, restarts, guard)
        await attempt.run()

    async def restart_workers() -> None:
        nonlocal hired
        await cast.manager.stop(*cast.manager.workers)
        starting = asyncio.ensure_future(cast.hire())  # on a cluster it may wait for a node
        await run_concurrently(starting, beside=[guard.keep_fed(recipe.health.stall_seconds)])
        hired = starting.result()

    try:
        run_store.folder.reserve_disk_space()
        await restarts.supervise("controller", run_attempt, restart_workers, failure=Stalled)
        assert attempt is not None
        summary = write_summary(run_store, "finished", attempt.details())
    except asyncio.CancelledError:
        write_summary(run_store, "stopped", attempt.details() if attempt else {})
        advice = f"Go on with `freewheel resume {run_store.folder.path}`."
        run_store.journal.event("stopped", f"The run stopped after {run_store.journal.step} steps. {advice}")
        raise
    except Exception as error:
        explained = explain(error, run_store.folder)
        record_failure(run_store, attempt.details() if attempt else {}, describe(explained))
        raise explained from explained.__cause__
    run_store.journal.event("finished", f"The run finished after {run_store.journal.step} steps.")
    return summary
