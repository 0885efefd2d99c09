"""A run's trainer and engines, each under its supervisor, and joined by the router and the publisher."""

import asyncio
from dataclasses import dataclass
from functools import partial

from freewheel.config.recipe import Recipe
from freewheel.engines.router import Router
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.worker import Client, Worker
from freewheel.store.run_store import RunStore
from freewheel.weight_sync.broadcaster import WeightBroadcaster
from freewheel.weight_sync.protocol import SnapshotConsumer
from freewheel.weight_sync.publisher import WeightPublisher
from freewheel.weight_sync.snapshot_pool import SnapshotPool
from freewheel.workers.api import EngineApi, ServerEngineApi
from freewheel.workers.colocated_engines import ColocatedEngines, ColocatedRanks, ColocatedServers
from freewheel.workers.colocation import Colocation
from freewheel.workers.engine_supervisor import EngineSupervisor
from freewheel.workers.manager import WorkerManager
from freewheel.workers.restarts import RestartPolicy
from freewheel.workers.trainer_group import TrainerGroup
from freewheel.workers.trainer_supervisor import TrainerSupervisor


@dataclass(frozen=True)
class Workers:
    """The processes as they were started. They start before a run has the folder that supervising needs."""

    trainer: TrainerGroup
    engines: list[Client[EngineApi]]
    colocated_servers: list[Client[ServerEngineApi]]

    @property
    def all(self) -> list[Worker]:
        return [*self.trainer.ranks, *self.engines, *self.colocated_servers]


class SupervisedWorkers:
    """The workers as the loops see them: one trainer and one router, whichever processes die."""

    def __init__(
        self,
        recipe: Recipe,
        manager: WorkerManager,
        started: Workers,
        run_store: RunStore,
        restarts: RestartPolicy,
        pool: SnapshotPool,
        evaluation: SnapshotConsumer,
        starts_at_zero: bool,
    ) -> None:
        """`starts_at_zero` says that a new trainer has the weights that the run started from."""
        restarts.report_started(started.all)
        self._manager = manager
        self._colocated_servers = started.colocated_servers
        self.router = Router([])
        self.trainer = TrainerSupervisor(
            started.trainer, manager.replace_trainer, run_store, restarts, starts_at_zero=starts_at_zero
        )
        placement = manager.known_placement
        engine_places = zip(started.engines, placement.engines, strict=True)
        urls = {engine.name: place.url for engine, place in engine_places}
        self.publisher = WeightPublisher(
            self.trainer,
            self.router,
            WeightBroadcaster(self.trainer, urls, recipe.engine.timeout),
            evaluation,
            pool,
            to_engines=placement.to_engines if placement.engines else None,
            to_evaluators=placement.to_evaluators,
            keep_cache_syncs=recipe.engine.keep_cache_syncs,
        )
        # The run goes on without an engine, so one can wait for as long as the cluster has no room for it.
        replace_engine = partial(manager.replace_engine, wait_forever=True)
        self.engines = [
            EngineSupervisor(engine, replace_engine, restarts, self.router, self.publisher)
            for engine in started.engines
        ]
        self.colocation = Colocation(
            recipe,
            self._colocated_engines(restarts),
            self.router,
            self.publisher,
            run_store.journal,
            is_only_engine=not self.engines,
        )

    @property
    def current(self) -> list[Worker]:
        """The workers now running, with replacements in place of those that have died."""
        engines = [supervisor.worker for supervisor in self.engines]
        return [*self.trainer.group.ranks, *engines, *self._colocated_servers]

    async def run(self) -> None:
        """Waits for workers to die, and replaces them. It ends only by raising."""
        engines = [supervisor.run() for supervisor in self.engines]
        await run_concurrently(self.trainer.run(), *engines)

    async def stop(self) -> None:
        workers = self.current
        # A reply brings the last spans. A worker that is still loading has none, and may take minutes.
        replies = [worker.ping() for worker in workers if worker.has_answered]
        await asyncio.gather(*replies, return_exceptions=True)
        await self._manager.stop(*workers)

    def _colocated_engines(self, restarts: RestartPolicy) -> ColocatedEngines:
        if not self._colocated_servers:
            return ColocatedRanks(self.trainer)
        return ColocatedServers(
            self.trainer, self.publisher, self._colocated_servers, self._manager.replace_engine, restarts
        )
