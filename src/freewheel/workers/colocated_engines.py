"""The two ways for a trainer's devices to generate: the ranks do it, or servers on the same devices wake."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import Protocol

from freewheel.engines.remote import GenerationApi
from freewheel.runtime.worker import Client, WorkerDied
from freewheel.weight_sync.publisher import WeightPublisher
from freewheel.workers.api import ServerEngineApi, TrainerApi
from freewheel.workers.restarts import RestartPolicy
from freewheel.workers.trainer_group import TrainerGroup
from freewheel.workers.trainer_supervisor import TrainerSupervisor


class ColocatedEngines(Protocol):
    """Lets `Colocation` switch the trainer's devices without knowing what generates on them."""

    async def start(self, version: int) -> Sequence[Client[GenerationApi]]:
        """Returns the workers that now generate. It may be cancelled at any point."""

    async def stop(self, on_cost: Callable[[float], None]) -> None:
        """Abort the engines' requests, so that a step may follow. If they aren't generating, nothing happens.

        `on_cost` is later given the seconds that starting and stopping have cost.
        """


class ColocatedRanks:
    """The trainer's own ranks generate, with the embedded engine."""

    def __init__(self, trainer: TrainerSupervisor) -> None:
        self._trainer = trainer
        self._generating: TrainerGroup | None = None

    async def start(self, version: int) -> Sequence[Client[GenerationApi]]:
        self._generating = await self._trainer.ready()
        self._generating.tell(TrainerApi.start_generating, version)
        return self._generating.ranks

    async def stop(self, on_cost: Callable[[float], None]) -> None:
        def report_cost(costs: asyncio.Future[list[float]]) -> None:
            if costs.exception() is None:  # a dead trainer is reported by the step that follows
                on_cost(max(costs.result()))

        if self._generating:  # calls reach a rank in order, so there is no need to wait
            self._generating.call(TrainerApi.stop_generating).add_done_callback(report_cost)
            self._generating = None


class ColocatedServers:
    """Inference servers that share the trainer's GPUs.

    NCCL can't send within one GPU, so their weights come from disk.
    """

    def __init__(
        self,
        trainer: TrainerSupervisor,
        publisher: WeightPublisher,
        servers: list[Client[ServerEngineApi]],
        replace_server: Callable[[Client[ServerEngineApi]], Awaitable[Client[ServerEngineApi]]],
        restarts: RestartPolicy,
    ) -> None:
        """A server that has died is replaced in `servers` when it is next wanted."""
        self._ranks = ColocatedRanks(trainer)
        self._publisher = publisher
        self._servers = servers
        self._replace_server = replace_server
        self._restarts = restarts
        self._is_started = False
        self._start_seconds = 0.0

    async def start(self, version: int) -> Sequence[Client[GenerationApi]]:
        started = time.monotonic()
        self._is_started = True
        snapshot = await self._publisher.snapshot("disk")
        ranks = await self._ranks.start(version)  # they only free what memory they can
        await _gather_from_live(rank.ping() for rank in ranks)
        await self._replace_dead_servers()
        await _gather_from_live(server.call(ServerEngineApi.load, snapshot) for server in self._servers)
        self._start_seconds = time.monotonic() - started
        return self._servers

    async def stop(self, on_cost: Callable[[float], None]) -> None:
        if not self._is_started:
            return
        started = time.monotonic()
        await _gather_from_live(server.call(ServerEngineApi.sleep) for server in self._servers)
        self._is_started = False
        server_seconds = self._start_seconds + time.monotonic() - started
        await self._ranks.stop(lambda rank_seconds: on_cost(rank_seconds + server_seconds))

    async def _replace_dead_servers(self) -> None:
        for index, server in enumerate(self._servers):
            if not server.is_dead:
                continue
            cause = server.death.result()
            if not isinstance(cause, WorkerDied):
                raise cause
            self._restarts.count_restart(server.name, cause)
            self._servers[index] = await self._replace_server(server)
            self._restarts.report_started([self._servers[index]])


async def _gather_from_live(replies: Iterable[Awaitable[None]]) -> None:
    async def unless_dead(reply: Awaitable[None]) -> None:
        with suppress(WorkerDied):
            await reply

    await asyncio.gather(*map(unless_dead, replies))
