"""Reads the state of an attempt's loops, for the watchdog, stall reports and the summary."""

from typing import Any

from freewheel.controller.wiring import RunParts
from freewheel.startup.run_context import RunContext
from freewheel.store.run_store import RunStore


class AttemptStatus:
    """The `RunStatus` that monitoring reads, so that it needs to know no loop. It changes nothing in them."""

    def __init__(self, context: RunContext, parts: RunParts, run_store: RunStore) -> None:
        self._recipe = context.recipe
        self._manager = context.manager
        self._teachers = context.teachers
        self._parts = parts
        self._run_store = run_store

    def progress(self) -> object:
        parts = self._parts
        step = self._run_store.journal.step
        starts = parts.rollouts.starts_despite_outage
        if starts is not None:  # the engines are left out, since probes keep them busy
            return step, starts, parts.workers.trainer.group.ranks[0].progress
        workers = [(worker.pid, worker.progress) for worker in self._manager.workers]
        bytes_read = self._run_store.checkpoints.bytes_read
        return step, parts.rollouts.started, parts.evaluation.steps, bytes_read, workers

    def is_waiting_for_worker(self) -> bool:
        """A teacher has time-outs of its own, and `tools.patience`."""
        return self._manager.is_waiting or self._parts.training.teaching.is_holding_batch

    def time_for_episodes(self) -> float:
        if not (self._parts.rollouts.is_playing or self._parts.evaluation.is_busy):
            return 0.0
        return max(settings.episode_timeout for settings in self._recipe.played)

    def waits(self) -> list[str]:
        parts = self._parts
        waits = [
            f"The train loop waits for {parts.training.waiting_for}.",
            f"The rollout loop waits for {parts.rollouts.waiting_for}.",
            f"The evaluation loop waits for {parts.evaluation.waiting_for}.",
        ]
        if parts.checkpointer.writing is not None:
            waits.append(f"The checkpoint of step {parts.checkpointer.writing} is being written.")
        return waits + (parts.rollout_workers.waits if parts.rollout_workers else [])

    def summary_details(self) -> dict[str, Any]:
        parts = self._parts
        costs = {worker.name: worker.costs for worker in parts.workers.current if worker.costs}
        if parts.rollout_workers:
            costs |= parts.rollout_workers.costs
        details: dict[str, Any] = {
            "health": parts.health.summary(),
            "skipped_tasks": len(parts.failures.skipped_tasks),
            "costs": costs | self._teachers.costs,
            "export": parts.health.advice(),
        }
        placement = self._manager.known_placement
        if placement.trainer.device == "cpu" and not self._recipe.cluster.address:
            details["cores"] = placement.cores
        return details | parts.reporter.times.summary()
