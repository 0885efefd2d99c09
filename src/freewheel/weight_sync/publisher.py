"""Hands each new version of the weights to the engines, and to the evaluation loop when it is due."""

import asyncio
from dataclasses import replace
from typing import Any

from freewheel.controller.eval_loop import EvalLoop
from freewheel.engines.remote import WorkerEngine
from freewheel.engines.router import Router
from freewheel.records import Snapshot, Transport
from freewheel.weight_sync.broadcaster import WeightBroadcaster
from freewheel.weight_sync.snapshot_pool import SnapshotPool
from freewheel.workers.placement import Placement
from freewheel.workers.trainer_supervisor import TrainerSupervisor


class WeightPublisher:
    def __init__(
        self,
        trainer: TrainerSupervisor,
        router: Router,
        broadcaster: WeightBroadcaster,
        evaluation: EvalLoop,
        pool: SnapshotPool,
        placement: Placement,
        keep_cache_syncs: int,
    ) -> None:
        self._trainer, self._router, self._broadcaster, self.evaluation = (
            trainer,
            router,
            broadcaster,
            evaluation,
        )
        self._pool, self._placement, self._period = pool, placement, keep_cache_syncs + 1
        self.stepping = asyncio.Lock()
        """Whenever it is free, the trainer holds the version that was published last."""
        self._engines: list[WorkerEngine] = []
        self._written: dict[Transport, tuple[Snapshot, asyncio.Future[None]]] = {}
        self._current: Snapshot | None = None
        self._sync: asyncio.Future[Any] | None = None
        self._version = self._revision = self._syncs = 0

    @property
    def cache_is_older(self) -> bool:
        """Whether the engines' caches hold keys and values from earlier weights."""
        return self._current is not None and self._current.keeps_cache

    async def synced(self) -> None:
        if self._sync is not None:
            await self._sync

    def enlist(self, engine: WorkerEngine) -> None:
        self._engines = [*(each for each in self._engines if not each.is_lost), engine]
        self._router.add(engine)

    async def catch_up(self, engine: WorkerEngine) -> None:
        """Enlist an engine that has replaced another. A broadcast reaches it only between two steps."""
        if self._placement.to_engines != "broadcast":
            self.enlist(engine)
            return
        await self._trainer.ready()  # not under the lock, which a stop needs
        async with self.stepping:
            waiting = [engine.worker] if self._current else []
            await self._broadcaster.deliver(self._revision, waiting, lambda: self.enlist(engine))

    async def publish(self, version: int, *, changed: bool, is_rollback: bool = False) -> None:
        """Returns once the trainer is free, so its next step overlaps the rest of the sync."""
        self._version, self._revision = version, version if changed else self._revision
        if self._placement.engines:  # a lent trainer reads its live weights
            await self.synced()
            keeps_cache = (
                self._syncs % self._period > 0 and not is_rollback if changed else self.cache_is_older
            )
            snapshot = replace(await self.snapshot(self._placement.to_engines), keeps_cache=keeps_cache)
            self._syncs += changed
            if snapshot.transport == "broadcast":
                workers = [each.worker for each in self._engines]
                await self._broadcaster.deliver(self._revision, workers, lambda: self._begin_sync(snapshot))
            else:
                self._begin_sync(snapshot)
        if self.evaluation.due(version):
            self.evaluation.offer(await self.snapshot(self._placement.to_evaluators))

    async def snapshot(self, transport: Transport) -> Snapshot:
        """Of the published version. It is written when it is first wanted, and lasts until the next is."""
        previous = self._written.get(transport)
        if previous is None or previous[0].revision != self._revision:
            path = self._pool.vacant_path(transport)
            snapshot = self._pool.hold(Snapshot(self._version, path, self._revision, transport=transport))
            self._written[transport] = snapshot, asyncio.ensure_future(self._write(snapshot, previous))
        snapshot, writing = self._written[transport]
        await asyncio.shield(writing)  # a loan that wanted it may be called off
        return replace(snapshot, version=self._version)

    def close(self) -> None:
        for _, writing in self._written.values():
            writing.cancel()
        self._pool.close()

    async def _write(
        self, snapshot: Snapshot, previous: tuple[Snapshot, asyncio.Future[None]] | None
    ) -> None:
        if previous is not None:
            await previous[1]
        if snapshot.transport != "broadcast":
            for error in filter(None, await self._trainer.call("write_snapshot", snapshot)):
                raise error
        if previous is not None:
            self._pool.release(previous[0])

    def _begin_sync(self, snapshot: Snapshot) -> None:
        previous, self._current = self._current, self._pool.hold(snapshot)

        def release_previous(sync: asyncio.Future[Any]) -> None:
            # Engines on a CPU compute from the previous file until they have switched.
            if not sync.cancelled() and sync.exception() is None and previous is not None:
                self._pool.release(previous)

        self._sync = self._router.load(snapshot)
        self._sync.add_done_callback(release_previous)
