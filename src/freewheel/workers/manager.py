"""Starts a run's workers where the placement puts them."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from freewheel.config.recipe import Recipe
from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.config.sections.workers import InferenceSettings, TrainerSettings
from freewheel.errors import RunError
from freewheel.network import LOOPBACK, Address
from freewheel.runtime.protocol import OpenRuntime, Runtime
from freewheel.runtime.service import Api, Method, Params, Result, ServiceSpec
from freewheel.runtime.worker import Client, Worker
from freewheel.trainer.algorithm_inputs import AlgorithmInputs
from freewheel.workers.api import (
    EMBEDDED_ENGINE,
    MODEL_TOOLS,
    NODE_PROBE,
    SERVER_ENGINE,
    TRAINER,
    EngineApi,
    ModelToolsApi,
    NodeProbeApi,
    ServerEngineApi,
)
from freewheel.workers.placement import Placement, WorkerPlacement, gains_from_cpu_bf16, place_workers
from freewheel.workers.resources import worker_name
from freewheel.workers.specs import EngineSpec, TrainerSpec
from freewheel.workers.trainer_group import TrainerGroup
from freewheel.workers.watcher import WorkerWatcher

LONE_EVALUATOR_SHARE = 0.8
EngineType: TypeAlias = Callable[[Path, WorkerPlacement, EngineSpec], ServiceSpec[Api]]


class WorkerManager:
    """Turns a recipe into running workers, and remembers how each was started so that it can be replaced."""

    def __init__(
        self,
        runtime: Runtime,
        open_runtime: OpenRuntime,
        recipe: Recipe,
        placement: Placement | None,
        *,
        evaluates: bool,
        seed_offset: int,
        allows_cpu_bf16: bool = False,
    ) -> None:
        """With no `placement`, a worker is asked what the machine has."""
        self.open_runtime = open_runtime
        """Opens the runtime for environments, whose workers are forked apart from those that import torch."""
        self.logs = runtime.logs
        self.watcher = WorkerWatcher(recipe.health.stall_seconds)
        self._runtime = runtime
        self._recipe = recipe
        self._placement = placement
        self._evaluates = evaluates
        self._seed_offset = seed_offset
        self._allows_cpu_bf16 = allows_cpu_bf16
        self._engine_numbers = itertools.count()
        self._restart_engine: dict[str, Callable[[bool], Awaitable[Client[Any]]]] = {}
        self._restart_trainer: Callable[[], Awaitable[TrainerGroup]]

    @property
    def workers(self) -> list[Worker]:
        return list(self._runtime.workers)

    @property
    def is_waiting(self) -> bool:
        """Whether the controller waits for a worker's reply or for a node.

        Either has a time limit of its own.
        """
        return bool(self._runtime.waiting_for_node) or any(worker.pending_calls for worker in self.workers)

    @property
    def known_placement(self) -> Placement:
        """The placement, once a worker has been started."""
        assert self._placement is not None
        return self._placement

    async def placement(self, model: Path) -> Placement:
        if self._placement is None:
            hardware = await self.call_model_tools(ModelToolsApi.hardware)
            if not (self._allows_cpu_bf16 and gains_from_cpu_bf16(model)):
                hardware = replace(hardware, cpu_bf16=False)
            self._placement = place_workers(self._recipe, hardware, evaluates=self._evaluates)
        return self._placement

    async def stacks(self) -> dict[str, str]:
        return await self._runtime.stacks()

    async def check_shared(self, folder: Path, what: str, *, is_written: bool) -> None:
        await self._runtime.check_shared(folder, what, is_written=is_written)

    async def call_model_tools(
        self, method: Method[ModelToolsApi, Params, Result], /, *args: Params.args, **kwargs: Params.kwargs
    ) -> Result:
        """Make one call, to a worker that is started for it."""
        worker = await self._start("set-up worker", MODEL_TOOLS(), self._recipe.trainer.timeout)
        result = await worker.call(method, *args, **kwargs)
        await self.stop(worker)
        return result

    async def start_probe(self, bundle: str) -> Client[NodeProbeApi]:
        return await self._start("probe", NODE_PROBE(), self._recipe.trainer.timeout, bundle=bundle)

    async def start_trainer(
        self,
        model: Path,
        settings: TrainerSettings,
        algorithm: AlgorithmSettings | None,
        algorithm_inputs: AlgorithmInputs | None = None,
        max_episode_tokens: int = 0,
    ) -> TrainerGroup:
        """Given `max_episode_tokens`, each rank has an embedded engine for colocation."""
        recipe = self._recipe
        placement = await self.placement(model)
        await self.check_shared(model, "model.name", is_written=False)
        broadcasts = algorithm is not None and placement.to_engines == "broadcast"
        spec = TrainerSpec(
            settings=settings,
            algorithm=algorithm,
            snapshot_dtype=placement.snapshot_dtype,
            colocated_share=recipe.engine.lent_share,
            algorithm_inputs=algorithm_inputs,
            lora=recipe.lora if algorithm else None,
            vision=recipe.vision,
            broadcast=recipe.engine if broadcasts else None,
        )
        self._restart_trainer = partial(self._start_ranks, model, spec, max_episode_tokens)
        return await self._restart_trainer()

    async def start_engines(self, model: Path, max_episode_tokens: int) -> list[Client[EngineApi]]:
        placement = await self.placement(model)
        broadcast = placement.to_engines == "broadcast"
        spec = replace(self._rollout_spec(max_episode_tokens), broadcast=broadcast)
        return await self._start_engines(
            "engine", _engine_type(spec.settings), placement.engines, model, spec
        )

    async def start_colocated_servers(
        self, model: Path, max_episode_tokens: int
    ) -> list[Client[ServerEngineApi]]:
        places = (await self.placement(model)).colocated_servers
        spec = replace(self._rollout_spec(max_episode_tokens), sleeps=True)
        # Run folders know them by this name.
        return await self._start_engines("lent engine", SERVER_ENGINE, places, model, spec)

    async def start_evaluators(
        self, model: Path, max_episode_tokens: int, *, alone: bool = False
    ) -> list[Client[EngineApi]]:
        """With `alone`, nothing else is running, so they get every core and most of their device."""
        settings = self._recipe.evaluator
        placement = await self.placement(model)
        places = placement.evaluators
        if alone:
            await self.check_shared(model, "model.name", is_written=False)
            threads = settings.threads or max(1, placement.cores // len(places))
            share = settings.memory_share or LONE_EVALUATOR_SHARE / len(places)
            places = [
                replace(place, threads=threads, memory_share=share, neighbours_share=0.0) for place in places
            ]
        if settings.is_server:  # it sizes its cache by the memory that is free, so its neighbours go first
            engines = [worker for worker in self.workers if "engine" in worker.name]
            await asyncio.gather(*(engine.ping() for engine in engines), return_exceptions=True)
        spec = EngineSpec(
            settings,
            max_episode_tokens,
            seed=0,
            lora=None if alone else self._recipe.lora,
            vision=self._recipe.vision,
        )
        return await self._start_engines("evaluator", _engine_type(settings), places, model, spec)

    async def replace_engine(self, engine: Client[Api], *, wait_forever: bool = False) -> Client[Api]:
        """The old one is reaped first, so that its device is free. `wait_forever` is for a lost node."""
        await self.stop(engine)
        return await self._restart_engine[engine.name](wait_forever)

    async def replace_trainer(self, group: TrainerGroup) -> TrainerGroup:
        await self.stop(*group.ranks)
        return await self._restart_trainer()

    async def stop(self, *workers: Worker) -> None:
        for worker in workers:  # all at once, or the ranks that are left would report each other's loss
            worker.disconnect()
        await asyncio.gather(*map(self._runtime.stop, workers))

    def _rollout_spec(self, max_episode_tokens: int) -> EngineSpec:
        recipe = self._recipe
        return EngineSpec(
            recipe.engine,
            max_episode_tokens,
            seed=0,
            lora=recipe.lora,
            vision=recipe.vision,
            routes=recipe.trainer.routing_replay,
            supports=recipe.rollout.support_limit is not None,
        )

    async def _start_ranks(self, model: Path, spec: TrainerSpec, max_episode_tokens: int) -> TrainerGroup:
        recipe = self._recipe
        places = self.known_placement.trainers
        address = await self._rendezvous_address(broadcasts=spec.broadcast is not None)
        ranks = []
        for rank, place in enumerate(places):
            engine = None
            if max_episode_tokens:
                engine = EngineSpec(recipe.engine, max_episode_tokens, self._next_seed(), recipe.lora)
            service = TRAINER(model, place, replace(spec, engine=engine, rank=rank, address=address))
            name = worker_name("trainer", rank, len(places))
            ranks.append(await self._start(name, service, spec.settings.timeout, bundle=place.bundle))
        return TrainerGroup(ranks, spec.settings.mesh)

    async def _rendezvous_address(self, *, broadcasts: bool) -> Address:
        urls = self._recipe.engine.urls
        # A process has one interface for all its groups, and some of the trainer's may be with servers.
        peer = str(urlsplit(urls[0]).hostname) if broadcasts and urls else LOOPBACK
        return await self._runtime.reserve_address(self.known_placement.trainer.bundle, peer)

    async def _start_engines(
        self,
        role: str,
        engine_type: EngineType[Api],
        places: list[WorkerPlacement],
        model: Path,
        spec: EngineSpec,
    ) -> list[Client[Api]]:
        on_cluster = bool(self._recipe.cluster.address)
        spec = replace(spec, snapshot_dtype=self.known_placement.snapshot_dtype, on_cluster=on_cluster)

        async def start(name: str, place: WorkerPlacement, wait_forever: bool) -> Client[Api]:
            service = engine_type(model, place, replace(spec, seed=self._next_seed()))
            return await self._start(
                name, service, spec.settings.timeout, bundle=place.bundle, wait_forever=wait_forever
            )

        engines = []
        try:
            for index, place in enumerate(places):
                name = worker_name(role, index, len(places))
                self._restart_engine[name] = partial(start, name, place)
                engines.append(await start(name, place, wait_forever=False))
        except RunError:
            await self.stop(*engines)
            raise
        return engines

    async def _start(
        self,
        name: str,
        service: ServiceSpec[Api],
        heartbeat_timeout: float,
        *,
        bundle: str = "",
        wait_forever: bool = False,
    ) -> Client[Api]:
        worker = await self._runtime.start(name, service, bundle=bundle, wait_forever=wait_forever)
        placement = self._placement
        workers = len(placement.trainers) + len(placement.engines) if placement else 1
        self.watcher.watch(worker, heartbeat_timeout, workers)
        return worker

    def _next_seed(self) -> int:
        """A different one for each engine."""
        return hash((self._recipe.run.seed, self._seed_offset, next(self._engine_numbers)))


def _engine_type(settings: InferenceSettings) -> EngineType[EngineApi]:
    if settings.is_server:
        return SERVER_ENGINE
    return EMBEDDED_ENGINE
