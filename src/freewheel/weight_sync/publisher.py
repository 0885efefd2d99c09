"""Hands each new version of the weights to the engines, and to the evaluation loop when it is due."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from freewheel.engines.remote import WorkerEngine
from freewheel.engines.router import Router
from freewheel.records import Snapshot, Transport, WeightChecksums
from freewheel.runtime.worker import Client
from freewheel.weight_sync.broadcaster import WeightBroadcaster
from freewheel.weight_sync.protocol import SnapshotConsumer, WeightReceiverApi, WeightSource
from freewheel.weight_sync.snapshot_pool import SnapshotPool


class _Write(NamedTuple):
    """A snapshot, and the task that ends once the trainer has written it."""

    snapshot: Snapshot
    task: asyncio.Task[WeightChecksums]


class WeightPublisher:
    """Tracks the published version, so that an engine that joins at any moment gets the right weights."""

    def __init__(
        self,
        trainer: WeightSource,
        router: Router,
        broadcaster: WeightBroadcaster,
        evaluation: SnapshotConsumer,
        pool: SnapshotPool,
        *,
        to_engines: Transport | None,
        to_evaluators: Transport,
        keep_cache_syncs: int,
    ) -> None:
        """`to_engines` is None if only the trainer generates, which reads its live weights."""
        self.stepping = asyncio.Lock()
        """Whenever it is free, the trainer holds the version that was published last."""
        self._trainer = trainer
        self._router = router
        self._broadcaster = broadcaster
        self._evaluation = evaluation
        self._pool = pool
        self._to_engines = to_engines
        self._to_evaluators = to_evaluators
        self._syncs_per_cache_drop = keep_cache_syncs + 1
        self._engines: list[Client[WeightReceiverApi]] = []
        self._writes: dict[Transport, _Write] = {}
        self._current: Snapshot | None = None
        self._sync: asyncio.Future[Any] | None = None
        self._version = 0
        self._revision = 0
        """The last version whose weights differ from those before it."""
        self._sync_count = 0

    @property
    def has_stale_kv_cache(self) -> bool:
        """Whether the engines' caches hold keys and values from earlier weights."""
        return self._current is not None and self._current.keeps_cache

    @property
    def transport(self) -> Transport | None:
        """How weights reach the dedicated engines."""
        return self._to_engines

    def sync_by_disk(self) -> None:
        """In place of the planned transport. Nothing may have been published yet."""
        assert self._current is None
        self._to_engines = "disk"

    async def wait_until_synced(self) -> None:
        if self._sync is not None:
            await self._sync

    def when_synced(self, callback: Callable[[], None]) -> None:
        """Calls back, without blocking, once the dedicated engines have the published version."""
        assert self._sync is not None
        self._sync.add_done_callback(lambda _: callback())

    def add_engine(
        self, worker: Client[WeightReceiverApi], engine: WorkerEngine, snapshot: Snapshot | None = None
    ) -> None:
        """`engine` is how the router sees `worker`. It loads `snapshot`, or else what the others last did."""
        self._engines = [other for other in self._engines if not other.is_dead]
        self._engines.append(worker)
        self._router.add(engine, snapshot)

    async def add_replacement(self, worker: Client[WeightReceiverApi], engine: WorkerEngine) -> None:
        """Add an engine in the middle of a run. A broadcast can reach it only between two steps."""
        if self._to_engines != "broadcast":
            self.add_engine(worker, engine)
            return
        await self._trainer.ready()  # not under the lock, which a stop needs
        async with self.stepping:
            receivers = [worker] if self._current else []
            # On a GPU, a trainer that has redone its steps holds slightly other weights than it published.
            snapshot = self._current and replace(self._current, checksums=await self._trainer.checksums())
            await self._broadcaster.broadcast(
                self._revision, receivers, lambda: self.add_engine(worker, engine, snapshot)
            )

    async def publish(self, version: int, *, changed: bool, is_rollback: bool = False) -> None:
        """Returns once the trainer is free, so its next step overlaps the rest of the sync."""
        self._version = version
        if changed:
            self._revision = version
        if self._to_engines:
            await self._publish_to_engines(self._to_engines, changed=changed, is_rollback=is_rollback)
        if self._evaluation.due(version):
            self._evaluation.offer(await self.snapshot(self._to_evaluators))

    async def snapshot(self, transport: Transport) -> Snapshot:
        """A snapshot of the published version.

        It is written on first use, and kept until the next is written.
        """
        write = self._writes.get(transport)
        if write is None or write.snapshot.revision != self._revision:
            path = self._pool.unused_path(transport)
            snapshot = self._pool.hold(Snapshot(self._version, path, self._revision, transport=transport))
            write = _Write(snapshot, asyncio.create_task(self._write(snapshot, previous=write)))
            self._writes[transport] = write
        checksums = await asyncio.shield(write.task)  # others still need the write if this call is cancelled
        return replace(write.snapshot, version=self._version, checksums=checksums)

    def close(self) -> None:
        for write in self._writes.values():
            write.task.cancel()
        self._pool.close()

    async def _publish_to_engines(self, transport: Transport, *, changed: bool, is_rollback: bool) -> None:
        await self.wait_until_synced()
        if changed:
            keeps_cache = self._sync_count % self._syncs_per_cache_drop > 0 and not is_rollback
        else:
            keeps_cache = self.has_stale_kv_cache
        snapshot = replace(await self.snapshot(transport), keeps_cache=keeps_cache)
        if changed:
            self._sync_count += 1
        if transport == "broadcast":
            # A replacement may still be verifying its first weights, and a broadcast would give up on it.
            await self._router.wait_until_all_synced()
            await self._broadcaster.broadcast(
                self._revision, self._engines, lambda: self._begin_sync(snapshot)
            )
        else:
            self._begin_sync(snapshot)

    async def _write(self, snapshot: Snapshot, previous: _Write | None) -> WeightChecksums:
        if previous is not None:
            await previous.task
        if snapshot.transport == "broadcast":
            checksums = await self._trainer.checksums()
        else:
            checksums = await self._trainer.write_snapshot(snapshot)
        if previous is not None:
            self._pool.release(previous.snapshot)
        return checksums

    def _begin_sync(self, snapshot: Snapshot) -> None:
        previous = self._current
        self._current = self._pool.hold(snapshot)

        def release_previous(sync: asyncio.Future[Any]) -> None:
            # Engines on a CPU compute from the previous file until they have switched.
            if not sync.cancelled() and sync.exception() is None and previous is not None:
                self._pool.release(previous)

        self._sync = self._router.load(snapshot)
        self._sync.add_done_callback(release_previous)
