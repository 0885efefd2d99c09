"""The two ways for a trainer's devices to generate: the ranks do it, or wake servers beside them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

from freewheel.runtime.worker import Worker, WorkerDied
from freewheel.weight_sync.publisher import WeightPublisher
from freewheel.workers.trainer_group import TrainerGroup
from freewheel.workers.trainer_supervisor import TrainerSupervisor


class ColocatedEngines(Protocol):
    async def open(self, version: int) -> list[Worker]:
        """The workers that now generate. It may be cancelled at any point."""

    async def close(self, note_cost: Callable[[float], None]) -> None:
        """They hand their requests back, and a step may follow. If it isn't open, nothing happens."""


class ColocatedRanks:
    def __init__(self, trainer: TrainerSupervisor) -> None:
        self._trainer = trainer
        self._lent: TrainerGroup | None = None

    async def open(self, version: int) -> list[Worker]:
        self._lent = await self._trainer.ready()
        self._lent.tell("lend", version)
        return self._lent.members

    async def close(self, note_cost: Callable[[float], None]) -> None:
        def note(costs: asyncio.Future[list[float]]) -> None:
            if costs.exception() is None:  # a dead trainer is reported by the step that follows
                note_cost(max(costs.result()))

        if self._lent:  # calls reach a rank in order, so there is no need to wait
            team, self._lent = self._lent, None
            team.call("reclaim").add_done_callback(note)


class ColocatedServers:
    """They share the trainer's GPUs, which NCCL can't send between, so their weights come from disk."""

    def __init__(
        self,
        trainer: TrainerSupervisor,
        publisher: WeightPublisher,
        servers: list[Worker],
        replace: Callable[[Worker], Awaitable[Worker]],
    ) -> None:
        self._trainer, self._publisher, self._servers, self._replace = trainer, publisher, servers, replace
        self._ranks = ColocatedRanks(trainer)
        self._is_open = False
        self._seconds = 0.0

    async def open(self, version: int) -> list[Worker]:
        started, self._is_open = time.monotonic(), True
        snapshot = await self._publisher.snapshot("disk")
        ranks = await self._ranks.open(version)  # they only free what memory they can
        await _all(ranks, Worker.report)
        for index, server in enumerate(self._servers):
            if server.death.done():
                self._servers[index] = await self._replace(server)
        await _all(self._servers, lambda server: server.call("load", snapshot))
        self._seconds = time.monotonic() - started
        return self._servers

    async def close(self, note_cost: Callable[[float], None]) -> None:
        if self._is_open:
            started = time.monotonic()
            await _all(self._servers, lambda server: server.call("sleep"))
            self._is_open, seconds = False, self._seconds + time.monotonic() - started
            await self._ranks.close(lambda own: note_cost(own + seconds))


async def _all(workers: list[Worker], call: Callable[[Worker], Awaitable[None]]) -> None:
    async def unless_lost(answer: Awaitable[None]) -> None:
        with suppress(WorkerDied):  # it is replaced when it is next wanted
            await answer

    await asyncio.gather(*(unless_lost(call(each)) for each in workers))
