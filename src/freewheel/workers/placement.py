"""Shares devices, cores and memory out among the workers."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from freewheel.config.recipe import Recipe
from freewheel.config.sections.workers import (
    COLOCATED_SERVER_SHARE,
    DEDICATED_GPU_SHARE,
    SHARED_GPU_SHARE,
    InferenceSettings,
    WorkerSettings,
)
from freewheel.errors import InputError
from freewheel.records import Transport


@dataclass(frozen=True)
class Hardware:
    cores: int
    gpus: int
    """On a cluster they are numbered as if they were in one machine."""


@dataclass(frozen=True)
class WorkerPlacement:
    device: str
    dtype: str
    threads: int
    memory_share: float = 1.0
    """For an engine or a lent trainer with no `cache_gb`, its share of the device."""
    gpus: tuple[int, ...] = ()
    """All that it uses, from `device` on."""
    neighbours_share: float = 0.0
    """What the engines that run beside it hold of that device."""
    url: str = ""
    bundle: str = ""


@dataclass(frozen=True)
class Placement:
    trainers: list[WorkerPlacement]
    threads_alone: int
    """Each rank's threads for a step during which nothing is sampled."""
    engines: list[WorkerPlacement]
    evaluators: list[WorkerPlacement]
    cores: int
    has_adapters: bool = False
    colocated_servers: list[WorkerPlacement] = field(default_factory=list)
    """Servers on the trainer's devices, which wake while those are lent."""
    to_engines: Transport = "memory"
    to_evaluators: Transport = "memory"

    @property
    def trainer(self) -> WorkerPlacement:
        return self.trainers[0]

    @property
    def snapshot_dtype(self) -> str:
        """Adapters are in fp32 in every worker."""
        readers = self.engines + self.evaluators + self.colocated_servers
        return (
            "float32" if self.has_adapters or any(each.dtype == "float32" for each in readers) else "bfloat16"
        )


def place_workers(recipe: Recipe, hardware: Hardware, *, evaluates: bool) -> Placement:
    """The trainer takes the first GPUs and engines the rest. Evaluators share the last engine's."""
    engine, evaluator, ranks = recipe.engine, recipe.evaluator, recipe.trainer.ranks
    found = [f"cuda:{index}" for index in range(hardware.gpus)] or ["cpu"]
    deal = _Dealer(recipe, hardware)
    trainers = deal("trainer", recipe.trainer, ranks, 1, found[:ranks])
    _check_ranks(trainers, recipe)
    taken = {device for (device,) in trainers} - {"cpu"}
    free = [device for device in found if device not in taken]
    spare, width = engine.devices or free or found, engine.tensor_parallel
    has_sleepers = recipe.lends and engine.is_server and not engine.urls
    # With no device to spare, those that are lent do all the generating.
    needs_none = not (engine.devices or free) and recipe.lends and (has_sleepers or ranks > 1)
    count = 0 if needs_none else max(1, len(spare) // width)
    count = len(engine.urls) or (count if engine.workers is None else engine.workers)
    if recipe.cluster.address and spare[0] != "cpu" and not (engine.devices or engine.urls):
        deal.check_room("engine", count * width, len(spare))
    engines = deal("engine", engine, count, width, spare)
    if has_sleepers and ranks % width:
        raise InputError(
            f"trainer.workers ({ranks}) must be a multiple of engine.tensor_parallel ({width}) "
            'for its devices to be lent. Change one, or set schedule.mode = "async".'
        )
    sleepers = [sum(trainers[first : first + width], ()) for first in range(0, ranks, width)]
    count = (
        len(evaluator.urls) or evaluator.workers or len(evaluator.devices) // evaluator.tensor_parallel or 1
    )
    last = [device for each in engines if not engine.urls for device in each] or spare
    if len(last) < evaluator.tensor_parallel:
        last = spare if len(spare) >= evaluator.tensor_parallel else found
    evaluators = deal(
        "evaluator",
        evaluator,
        count * evaluates,
        evaluator.tensor_parallel,
        last[-evaluator.tensor_parallel :],
    )

    cores, is_here = hardware.cores, bool(engines) and not engine.urls
    trainer_threads = recipe.trainer.threads or max(1, (cores // 2 if is_here else cores) // ranks)
    engine_threads = max(1, (cores - trainer_threads * ranks) // max(1, len(engines)))

    def shares(device: str) -> tuple[float, float]:
        """What all the engines on a device get, and what all its evaluators get."""
        if device == "cpu":
            return 0.5, 0.25
        if device in taken:
            return 0.2, 0.12
        is_split = _users(engines, device) and _users(evaluators, device)
        return (SHARED_GPU_SHARE, 0.22) if is_split else (DEDICATED_GPU_SHARE, DEDICATED_GPU_SHARE)

    def places(
        settings: InferenceSettings,
        groups: list[tuple[str, ...]],
        threads: int,
        share: Callable[[str], float],
    ) -> list[WorkerPlacement]:
        default = [min(share(device) / _users(groups, device) for device in each) for each in groups]
        return [
            replace(_place(settings, each, threads), memory_share=settings.memory_share or own, url=url)
            for each, own, url in zip(groups, default, settings.urls or [""] * len(groups), strict=False)
        ]

    def beside(
        place: WorkerPlacement, others: list[WorkerPlacement], share: float | None = None
    ) -> WorkerPlacement:
        held = [sum(each.memory_share for each in others if gpu in each.gpus) for gpu in place.gpus]
        return replace(
            place, memory_share=share or place.memory_share, neighbours_share=max(held, default=0.0)
        )

    dedicated = places(engine, engines, engine_threads, lambda device: shares(device)[0])
    scorers = places(evaluator, evaluators, max(1, cores // 4 // count), lambda device: shares(device)[1])
    placement = Placement(
        trainers=[
            beside(
                _place(recipe.trainer, each, trainer_threads),
                dedicated + scorers,
                engine.lent_share or shares(each[0])[0],
            )
            for each in trainers
        ],
        threads_alone=_place(recipe.trainer, trainers[0], max(1, cores // ranks)).threads,
        engines=dedicated,
        evaluators=[beside(each, dedicated) for each in scorers],
        cores=cores,
        has_adapters=recipe.lora is not None,
        colocated_servers=[
            beside(_place(engine, each, trainer_threads), [], engine.lent_share or COLOCATED_SERVER_SHARE)
            for each in sleepers
            if has_sleepers
        ],
    )
    shares_memory = not (recipe.cluster.address or evaluator.is_server)
    return replace(
        placement,
        to_engines=_transport(recipe, placement),
        to_evaluators="memory" if shares_memory else "disk",
    )


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = Path("/sys/fs/cgroup/cpu.max")  # a container often sees more cores than it may use
    quota, period = limit.read_text().split() if limit.is_file() else ("max", "")
    return cores if quota == "max" else max(1, min(cores, int(quota) // int(period)))


class _Dealer:
    def __init__(self, recipe: Recipe, hardware: Hardware) -> None:
        self._gpus = hardware.gpus
        self._there_are = (
            f"the run has {self._gpus} of the cluster's GPUs (cluster.gpus)"
            if recipe.cluster.address
            else f"torch sees {self._gpus} CUDA devices here"
        )

    def __call__(
        self, section: str, settings: WorkerSettings, count: int, width: int, default: list[str]
    ) -> list[tuple[str, ...]]:
        """The devices of each of `count` workers. Attached servers have their own, elsewhere."""
        if isinstance(settings, InferenceSettings) and settings.urls:
            return [("cpu",)] * count
        devices = settings.devices or default
        for device in devices:
            if device != "cpu" and int(device.removeprefix("cuda:")) >= self._gpus:
                raise InputError(
                    f"{section}.devices names {device}, but {self._there_are}. "
                    "Leave the key out to have devices found."
                )
        if count and "cpu" not in devices:
            self.check_room(section, count if section == "trainer" else width, len(set(devices)))
        return [
            tuple(devices[(index * width + each) % len(devices)] for each in range(width))
            for index in range(count)
        ]

    def check_room(self, section: str, needed: int, offered: int) -> None:
        if needed > offered:
            keys = (
                "trainer.workers"
                if section == "trainer"
                else f"{section}.workers or {section}.tensor_parallel"
            )
            raise InputError(
                f"The {section} needs {needed} GPUs and can have {offered}: {self._there_are}. Lower {keys}."
            )


def _check_ranks(trainers: list[tuple[str, ...]], recipe: Recipe) -> None:
    if len({device == "cpu" for (device,) in trainers}) > 1:
        raise InputError(f"trainer.devices mixes CPUs and GPUs: {recipe.trainer.devices}. Name one kind.")


def _users(groups: list[tuple[str, ...]], device: str) -> int:
    return sum(device in each for each in groups)


def _place(settings: WorkerSettings, devices: tuple[str, ...], threads: int) -> WorkerPlacement:
    gpus = tuple(int(each.removeprefix("cuda:")) for each in devices if each != "cpu")
    is_attached = isinstance(settings, InferenceSettings) and bool(settings.urls)
    dtype = settings.dtype if settings.dtype != "auto" else "bfloat16" if gpus or is_attached else "float32"
    # Beside a GPU, threads only help to copy weights.
    threads = 1 if is_attached else settings.threads or (min(threads, 8) if gpus else threads)
    return WorkerPlacement(devices[0], dtype, threads, gpus=gpus)


def _transport(recipe: Recipe, placement: Placement) -> Transport:
    engine, on_gpus = recipe.engine, bool(placement.trainer.gpus)
    taken = {gpu for place in placement.trainers for gpu in place.gpus}
    obstacle = None
    if engine.kind == "vllm" and not on_gpus:
        obstacle = "vLLM takes a broadcast only over NCCL, and the trainer has no GPU"
    elif any(bool(place.gpus) != on_gpus for place in placement.engines if not place.url):
        obstacle = "the trainer and the engines must all be on GPUs, or all on CPUs"
    elif any(taken.intersection(place.gpus) for place in placement.engines):
        obstacle = "NCCL can't send from a GPU to itself"
    if engine.weights == "broadcast" and obstacle:
        raise InputError(f'engine.weights can\'t be "broadcast": {obstacle}. Leave the key out.')
    if engine.weights != "auto":
        return engine.weights
    if not (engine.is_server or recipe.cluster.address):
        return "memory"
    return "disk" if obstacle or (engine.is_server and (recipe.lora or not on_gpus)) else "broadcast"
