"""Arranges the broadcasts of weights from the trainer's ranks to the engines."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from freewheel.runtime.group import ClientGroup
from freewheel.runtime.worker import Client, Worker, WorkerDied
from freewheel.weight_sync.protocol import WeightReceiverApi, WeightSenderApi, WeightSource


class WeightBroadcaster:
    """Keeps each engine in a group with a rank. One that misses any weights is failed, and so replaced."""

    def __init__(self, trainer: WeightSource, urls: Mapping[str, str], join_timeout: float) -> None:
        """`urls` has every engine's name, in order, with its server's address if that is attached."""
        self._trainer = trainer
        self._urls = urls
        self._join_timeout = join_timeout
        self._connected_to: WeakKeyDictionary[Worker, ClientGroup[WeightSenderApi]] = WeakKeyDictionary()
        self._revisions: WeakKeyDictionary[Worker, int] = WeakKeyDictionary()

    async def broadcast(
        self, revision: int, engines: Sequence[Client[WeightReceiverApi]], begin_sync: Callable[[], None]
    ) -> None:
        """The trainer must stay at `revision` meanwhile. `begin_sync` has the engines stop and listen."""
        outdated = [engine for engine in engines if self._revisions.get(engine) != revision]
        group = await self._trainer.ready()
        unconnected = [engine for engine in outdated if self._connected_to.get(engine) is not group]
        await asyncio.gather(*(self._connect(engine, group) for engine in unconnected))
        begin_sync()
        names = [engine.name for engine in outdated if not engine.is_dead]
        if not names:
            return
        failures: dict[str, str] = {}
        try:
            for rank_failures in await group.call(WeightSenderApi.broadcast, revision, names):
                failures |= rank_failures
        except WorkerDied:
            failures = dict.fromkeys(names, "the trainer was lost")
        for engine in outdated:
            self._revisions[engine] = revision
            if engine.name in failures:
                cause = failures[engine.name]
                engine.fail(WorkerDied(f"The broadcast to the {engine.name} broke off: {cause}."))

    async def _connect(self, engine: Client[WeightReceiverApi], group: ClientGroup[WeightSenderApi]) -> None:
        sender = group.ranks[list(self._urls).index(engine.name) % len(group.ranks)]
        host = urlsplit(self._urls[engine.name]).hostname or engine.host
        try:
            ranks = await engine.call(WeightReceiverApi.broadcast_ranks)  # it answers once it has loaded
            broadcast_init = await sender.call(WeightSenderApi.open_broadcast, engine.name, ranks, host)
            joining = engine.call(WeightReceiverApi.join_broadcast, broadcast_init)
            await asyncio.wait_for(joining, self._join_timeout)
            self._connected_to[engine] = group
        except (WorkerDied, TimeoutError):
            message = (
                f"The {engine.name} could not join the trainer's broadcast. "
                'If the two can\'t reach each other, set engine.weights = "disk".'
            )
            engine.fail(WorkerDied(message))
