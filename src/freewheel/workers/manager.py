"""Starts a run's workers in their places."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from freewheel.config.recipe import Recipe
from freewheel.config.sections.algorithm import AlgorithmSettings
from freewheel.config.sections.workers import TrainerSettings
from freewheel.errors import RunError
from freewheel.network import address_toward, free_port
from freewheel.records import Span
from freewheel.runtime.protocol import OpenRuntime, Runtime
from freewheel.runtime.worker import Worker, WorkerDied
from freewheel.trainer.algorithm_inputs import AlgorithmInputs
from freewheel.workers.placement import Placement, WorkerPlacement, place_workers
from freewheel.workers.resources import worker_name
from freewheel.workers.specs import EngineSpec, TrainerSpec
from freewheel.workers.trainer_group import TrainerGroup

ERRANDS = "freewheel.workers.services.model_tools:ModelToolsService"
TRAINER = "freewheel.workers.services.trainer:TrainerService"
ENGINE, SERVER = (
    "freewheel.workers.services.engine:EngineService",
    "freewheel.workers.services.server:ServerService",
)


class WorkerManager:
    def __init__(
        self,
        runtime: Runtime,
        open_runtime: OpenRuntime,
        recipe: Recipe,
        placement: Placement | None,
        evaluates: bool,
    ) -> None:
        """With no `placement`, a worker is asked what the machine has."""
        self._runtime, self._recipe, self._placement, self._evaluates = runtime, recipe, placement, evaluates
        self.open_runtime = open_runtime
        """For environments, whose workers are made apart from those that import torch."""
        self._engines_made = itertools.count()
        self.on_spans: Callable[[str, list[Span]], None] = lambda worker, spans: None
        self.on_stuck: Callable[[str], Awaitable[None]] = lambda account: asyncio.sleep(0)
        self.salt = 0
        """Keeps the engines of a resumed run from drawing the numbers that they drew before."""
        self.stacks, self.check_shared = runtime.stacks, runtime.check_shared
        self._starters: dict[str, Callable[..., Awaitable[Worker]]] = {}
        self._start_team: Callable[[], Awaitable[TrainerGroup]]
        self._watches: set[asyncio.Task[None]] = set()

    @property
    def workers(self) -> list[Worker]:
        return list(self._runtime.workers)

    @property
    def is_waiting(self) -> bool:
        """For a worker's answer or for a node. Either has a limit of its own."""
        return bool(self._runtime.waiting_for_room) or any(worker.owed for worker in self.workers)

    @property
    def known_placement(self) -> Placement:
        assert self._placement is not None
        return self._placement

    async def placement(self) -> Placement:
        if self._placement is None:
            self._placement = place_workers(
                self._recipe, await self.errand("hardware"), evaluates=self._evaluates
            )
        return self._placement

    async def errand(self, method: str, *args: Any) -> Any:
        worker = await self._start("set-up worker", ERRANDS, self._recipe.trainer.timeout)
        result = await worker.call(method, *args)
        await self.dismiss(worker)
        return result

    async def trainer(
        self,
        model: Path,
        settings: TrainerSettings,
        algorithm: AlgorithmSettings | None,
        algorithm_inputs: AlgorithmInputs | None = None,
        longest: int = 0,
    ) -> TrainerGroup:
        """Given `longest`, the most tokens of an episode, it generates while it is lent."""
        placement, recipe = await self.placement(), self._recipe
        places, broadcasts = placement.trainers, algorithm and placement.to_engines == "broadcast"
        await self.check_shared(model, "model.name", is_written=False)

        async def start() -> TrainerGroup:
            address = await self._runtime.free_address(places[0].bundle)
            if broadcasts and recipe.engine.urls and not recipe.cluster.address:
                # A process has one interface for all its groups, and some of this one's are with servers.
                host = address_toward(str(urlsplit(recipe.engine.urls[0]).hostname))
                address = host, free_port(host)
            members = []
            for rank, place in enumerate(places):
                job = TrainerSpec(
                    settings=settings,
                    algorithm=algorithm,
                    snapshot_dtype=placement.snapshot_dtype,
                    engine=EngineSpec(recipe.engine, longest, self._seed(), recipe.lora) if longest else None,
                    lent_share=recipe.engine.lent_share,
                    algorithm_inputs=algorithm_inputs,
                    lora=recipe.lora if algorithm else None,
                    broadcast=recipe.engine if broadcasts else None,
                    rank=rank,
                    address=address,
                )
                name = worker_name("trainer", rank, len(places))
                members.append(
                    await self._start(name, TRAINER, settings.timeout, model, place, job, bundle=place.bundle)
                )
            return TrainerGroup(members)

        self._start_team = start
        return await start()

    async def engines(self, model: Path, longest: int, *, sleepers: bool = False) -> list[Worker]:
        placement, recipe = await self.placement(), self._recipe
        job = EngineSpec(
            recipe.engine,
            longest,
            seed=0,
            lora=recipe.lora,
            routes=recipe.trainer.routing_replay,
            supports=recipe.rollout.support_limit is not None,
            broadcast=placement.to_engines == "broadcast" and not sleepers,
            sleeps=sleepers,
        )
        role, places = ("lent engine", placement.sleepers) if sleepers else ("engine", placement.engines)
        return await self._engines(role, places, model, job)

    async def evaluators(self, model: Path, longest: int, *, alone: bool = False) -> list[Worker]:
        """With `alone`, nothing else is running, so they get every core and most of their device."""
        placement, settings = await self.placement(), self._recipe.evaluator
        places = placement.evaluators
        if alone:
            await self.check_shared(model, "model.name", is_written=False)
            threads = settings.threads or max(1, placement.cores // len(places))
            share = settings.memory_share or 0.8 / len(places)
            places = [
                replace(place, threads=threads, memory_share=share, neighbours_share=0.0) for place in places
            ]
        if settings.is_server:  # it sizes its cache by the memory that is free, so its neighbours go first
            await asyncio.gather(
                *(each.report() for each in self.workers if "engine" in each.name), return_exceptions=True
            )
        job = EngineSpec(settings, longest, seed=0, lora=None if alone else self._recipe.lora)
        return await self._engines("evaluator", places, model, job)

    async def replace(self, worker: Worker, *, patient: bool = False) -> Worker:
        """The old one is reaped first, so that its device is free. A `patient` one may wait for a node."""
        await self.dismiss(worker)
        return await self._starters[worker.name](patient)

    async def replace_team(self, team: TrainerGroup) -> TrainerGroup:
        await self.dismiss(*team.members)
        return await self._start_team()

    async def dismiss(self, *workers: Worker) -> None:
        for worker in workers:  # all at once, or the ranks that are left would report each other's going
            worker.give_up(WorkerDied(f"The {worker.name} was shut down."))
        await asyncio.gather(*map(self._runtime.stop, workers))

    async def _engines(
        self, role: str, places: list[WorkerPlacement], model: Path, job: EngineSpec
    ) -> list[Worker]:
        settings, dtype = job.settings, (await self.placement()).snapshot_dtype
        job = replace(job, snapshot_dtype=dtype, on_cluster=bool(self._recipe.cluster.address))

        async def start(name: str, place: WorkerPlacement, patient: bool = False) -> Worker:
            service = SERVER if settings.is_server else ENGINE
            arguments = model, place, replace(job, seed=self._seed())
            return await self._start(
                name, service, settings.timeout, *arguments, bundle=place.bundle, patient=patient
            )

        workers = []
        try:
            for index, place in enumerate(places):
                name = worker_name(role, index, len(places))
                self._starters[name] = partial(start, name, place)
                workers.append(await start(name, place))
        except RunError:
            await self.dismiss(*workers)
            raise
        return workers

    async def _start(
        self,
        name: str,
        service: str,
        timeout: float,
        *arguments: Any,
        bundle: str = "",
        patient: bool = False,
    ) -> Worker:
        worker = await self._runtime.start(name, service, *arguments, bundle=bundle, patient=patient)
        worker.on_spans = lambda spans: self.on_spans(name, spans)
        for watch in map(
            asyncio.create_task, (self._heed_silence(worker, timeout), self._heed_progress(worker))
        ):
            self._watches.add(watch)
            watch.add_done_callback(self._watches.discard)
            worker.death.add_done_callback(partial(_cancel, watch))
        return worker

    async def _heed_silence(self, worker: Worker, seconds: float) -> None:
        await worker.fall_silent(seconds)
        worker.give_up(WorkerDied(f"The {worker.name} gave no sign of life for {seconds:g} s."))

    async def _heed_progress(self, worker: Worker) -> None:
        await worker.get_stuck(seconds := self._recipe.health.stall_seconds)
        account = f"The {worker.name} made no progress for {seconds:g} s (health.stall_seconds)."
        try:
            await self.on_stuck(account)
        finally:
            worker.give_up(WorkerDied(account))

    def _seed(self) -> int:
        """A different one for each engine."""
        return hash((self._recipe.run.seed, self.salt, next(self._engines_made)))


def _cancel(task: "asyncio.Task[None]", _: object) -> None:
    task.cancel()


def describe_workers(workers: list[Worker]) -> str:
    return f"Started {', '.join(map(str, workers))}."
