"""Runs the controller, again after each stall, and records how the run ended."""

import asyncio
import shlex
import traceback
from functools import partial
from typing import Any

from freewheel.controller.attempt import RunAttempt
from freewheel.controller.wiring import wire
from freewheel.errors import InputError, RunError
from freewheel.monitoring.summary import DISK_ERRORS, explain_disk_error, record_failure, write_summary
from freewheel.monitoring.watchdog import LoopGuard, Stalled
from freewheel.runtime.concurrency import run_concurrently
from freewheel.startup.run_context import RunContext
from freewheel.store.run_store import RunStore
from freewheel.workers.restarts import RestartPolicy
from freewheel.workers.supervised import Workers


class Attempts:
    """Holds what outlasts one `RunAttempt`: the restart budget, and the last attempt for the summary."""

    def __init__(self, context: RunContext, workers: Workers, run_store: RunStore, guard: LoopGuard) -> None:
        self._context = context
        self._workers = workers
        self._run_store = run_store
        self._guard = guard
        self._restarts = RestartPolicy(context.recipe.health.max_restarts, run_store.journal)
        self._attempt: RunAttempt | None = None
        self._logs = context.manager.logs
        self._logs.keep_in(run_store.folder.logs)
        for host in context.hosts:
            host.logs = self._logs
            host.add_loss_listener(
                partial(self._restarts.count_lost_worker, f"worker of {host.settings.name}")
            )
        context.second_models.on_loss.append(self._restarts.count_lost_worker)

    async def run(self) -> dict[str, Any]:
        """Returns the summary of a finished run. One is written however the run ends."""
        run_store = self._run_store
        journal = run_store.journal
        try:
            run_store.folder.reserve_disk_space()
            await self._restarts.supervise("controller", self._run_attempt, self._restart_workers, Stalled)
            summary = write_summary(run_store, "finished", self._summary_details())
        except asyncio.CancelledError:
            write_summary(run_store, "stopped", self._summary_details())
            advice = f"Go on with `freewheel resume {shlex.quote(str(run_store.folder.path))}`."
            journal.event("stopped", f"The run stopped after {journal.step} steps. {advice}")
            raise
        except DISK_ERRORS as error:
            explained = explain_disk_error(error, run_store.folder)
            record_failure(run_store, self._summary_details(), str(explained))
            raise explained from None
        except Exception as error:
            if not isinstance(error, InputError | RunError):
                self._logs.keep_traceback("controller", traceback.format_exc())
            message = str(error) if isinstance(error, InputError | RunError) else repr(error)
            record_failure(run_store, self._summary_details(), message)
            raise
        journal.event("finished", f"The run finished after {journal.step} steps.")
        return summary

    async def _run_attempt(self) -> None:
        parts = wire(self._context, self._workers, self._run_store, self._restarts)
        self._attempt = RunAttempt(self._context, parts, self._run_store, self._guard)
        await self._attempt.run()

    async def _restart_workers(self) -> None:
        manager = self._context.manager
        await manager.stop(*manager.workers)
        starting = asyncio.ensure_future(self._context.start_workers())  # on a cluster it may wait for a node
        stall_seconds = self._context.recipe.health.stall_seconds
        await run_concurrently(starting, beside=[self._guard.keep_fed(stall_seconds)])
        self._workers = starting.result()

    def _summary_details(self) -> dict[str, Any]:
        return self._attempt.status.summary_details() if self._attempt else {}
