"""Tells rollout workers which engine the router has chosen for each group, and when that no longer holds."""

import asyncio
import itertools
from collections import defaultdict
from contextlib import suppress
from weakref import WeakKeyDictionary

from freewheel.engines.protocol import Engine
from freewheel.engines.remote import WorkerEngine
from freewheel.engines.router import Router
from freewheel.playing.api import EngineAddress, RolloutApi
from freewheel.runtime.worker import Client, Worker, WorkerDied


class EngineAssignments:
    """A worker hears of a sync before it gets any later episode, so none starts under older weights.

    A request that was under way is aborted by its engine or sampled with the new weights. Either way, each
    token has the version that sampled it.
    """

    def __init__(self, router: Router, key: bytes) -> None:
        self._router = router
        self._key = key
        self._changes = 0
        self._ports: WeakKeyDictionary[Worker, asyncio.Future[int]] = WeakKeyDictionary()
        self._new_numbers = itertools.count()
        self._numbers: dict[Engine, int] = {}
        self._users: dict[Engine, set[Client[RolloutApi]]] = defaultdict(set)
        self._with_assignments: set[Client[RolloutApi]] = set()
        router.on_change = self._on_change

    async def assign(self, worker: Client[RolloutApi], group: int) -> None:
        while True:
            changes = self._changes
            engine = await self._router.ready_engine(group)
            assert isinstance(engine, WorkerEngine)
            port = await self._port_of(engine.worker)
            if port is None:
                self._router.remove(engine)
            elif changes == self._changes:
                self._tell(worker, group, engine, port)
                self._router.release_if_idle(group)  # its episodes may have ended meanwhile
                return

    async def _port_of(self, engine: Worker) -> int | None:
        """None if it is dead."""
        if engine not in self._ports:
            self._ports[engine] = engine.listen(self._key)
        with suppress(WorkerDied):
            port = await asyncio.shield(self._ports[engine])
            return None if engine.is_dead else port
        return None

    def _tell(self, worker: Client[RolloutApi], group: int, engine: WorkerEngine, port: int) -> None:
        if engine not in self._numbers:
            self._numbers[engine] = next(self._new_numbers)
        self._users[engine].add(worker)
        self._with_assignments.add(worker)
        address = EngineAddress(self._numbers[engine], engine.worker.name, (engine.worker.host, port))
        worker.tell(RolloutApi.assign_engine, group, address)

    def _on_change(self, removed: Engine | None) -> None:
        self._changes += 1
        while self._with_assignments:
            self._with_assignments.pop().tell(RolloutApi.forget_assignments)
        if removed and removed in self._numbers:
            number = self._numbers.pop(removed)
            for worker in self._users.pop(removed):
                worker.tell(RolloutApi.remove_engine, number)
