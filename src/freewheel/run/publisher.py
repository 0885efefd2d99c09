"""Hands each new version of the weights to the engines."""

import asyncio
from dataclasses import replace
from typing import Any

from freewheel.engines.router import Router
from freewheel.records import Snapshot
from freewheel.runtime.worker import Worker
from freewheel.weights.pool import SnapshotPool


class Publisher:
    def __init__(self, trainer: Worker, router: Router, pool: SnapshotPool) -> None:
        self._trainer, self._router, self._pool = trainer, router, pool
        self._current: Snapshot | None = None
        self._sync: asyncio.Future[Any] | None = None

    async def publish(self, version: int, *, changed: bool) -> Snapshot:
        """Returns once the sync has begun, so the trainer's next step overlaps it."""
        if self._sync is not None:
            await self._sync
        previous = self._current
        if previous is None or changed:
            snapshot = self._pool.hold(Snapshot(version, self._pool.vacant_path(), revision=version))
            await self._trainer.call("write_snapshot", snapshot.path)
        else:
            snapshot = self._pool.hold(replace(previous, version=version))

        def release_previous(sync: asyncio.Future[Any]) -> None:
            # Engines on a CPU compute from the previous file until they have switched.
            if not sync.cancelled() and sync.exception() is None and previous is not None:
                self._pool.release(previous)

        self._current, self._sync = snapshot, self._router.load(snapshot)
        self._sync.add_done_callback(release_previous)
        return snapshot
