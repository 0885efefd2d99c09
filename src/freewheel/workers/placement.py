"""Decides each worker's devices, threads and share of memory, and how weights reach it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from freewheel.config.recipe import Recipe
from freewheel.config.sections.workers import (
    COLOCATED_SERVER_SHARE,
    DEDICATED_GPU_SHARE,
    SHARED_GPU_SHARE,
    InferenceSettings,
    WorkerSettings,
)
from freewheel.errors import InputError
from freewheel.model.folder import base_of, read_config
from freewheel.records import Transport
from freewheel.workers.devices import DeviceAssignment, Devices, assign_devices, gpu_number

MAX_THREADS_BESIDE_GPU = 8
"""There, threads only help to copy weights."""
MIN_BF16_WIDTH = 512


@dataclass(frozen=True)
class Hardware:
    """What a run may use. The controller has to be told, since it never imports torch."""

    cores: int
    gpus: int
    """On a cluster they are numbered as if they were in one machine."""
    cpu_bf16: bool = False
    """Whether the trainer and embedded engines are faster in bf16 on a CPU."""


@dataclass(frozen=True)
class WorkerPlacement:
    """Where one worker runs, and how much it may use there."""

    device: str
    dtype: str
    threads: int
    memory_share: float = 1.0
    """For an engine or a colocated trainer with no `cache_gb`, its share of the device."""
    gpus: tuple[int, ...] = ()
    """All that it uses, from `device` on."""
    neighbours_share: float = 0.0
    """What the engines that run beside it hold of that device."""
    url: str = ""
    bundle: str = ""


@dataclass(frozen=True)
class Placement:
    """Every worker's place. It is decided once, so that a replacement goes where the lost worker was."""

    trainers: list[WorkerPlacement]
    threads_alone: int
    """Each rank's threads for a step during which nothing is sampled."""
    engines: list[WorkerPlacement]
    evaluators: list[WorkerPlacement]
    cores: int
    has_adapters: bool = False
    colocated_servers: list[WorkerPlacement] = field(default_factory=list)
    """Servers on the trainer's devices, which wake while the trainer waits."""
    to_engines: Transport = "memory"
    to_evaluators: Transport = "memory"

    @property
    def trainer(self) -> WorkerPlacement:
        return self.trainers[0]

    @property
    def snapshot_dtype(self) -> str:
        """Adapters are in fp32 in every worker."""
        readers = self.engines + self.evaluators + self.colocated_servers
        needs_float32 = self.has_adapters or any(reader.dtype == "float32" for reader in readers)
        return "float32" if needs_float32 else "bfloat16"


def place_workers(recipe: Recipe, hardware: Hardware, *, evaluates: bool) -> Placement:
    """The trainer takes the first GPUs and engines the rest. Evaluators share the last engine's."""
    devices = assign_devices(recipe, hardware.gpus, evaluates=evaluates)
    if hardware.cpu_bf16:
        recipe = _preferring_bf16(recipe)
    cores = hardware.cores
    ranks = recipe.trainer.ranks
    has_local_engines = bool(devices.engines) and not recipe.engine.urls
    trainer_cores = cores // 2 if has_local_engines else cores
    trainer_threads = recipe.trainer.threads or max(1, trainer_cores // ranks)
    engine_threads = max(1, (cores - trainer_threads * ranks) // max(1, len(devices.engines)))
    evaluator_threads = max(1, cores // 4 // max(1, len(devices.evaluators)))

    engines = _place_engines(
        recipe.engine, devices.engines, engine_threads, lambda device: _memory_shares(device, devices).engines
    )
    evaluators = _place_engines(
        recipe.evaluator,
        devices.evaluators,
        evaluator_threads,
        lambda device: _memory_shares(device, devices).evaluators,
    )
    trainers = []
    for rank_devices in devices.trainers:
        share = recipe.engine.lent_share or _memory_shares(rank_devices[0], devices).engines
        place = replace(_place(recipe.trainer, rank_devices, trainer_threads), memory_share=share)
        trainers.append(_with_neighbours(place, engines + evaluators))
    colocated_servers = []
    for server_devices in devices.colocated_servers:
        share = recipe.engine.lent_share or COLOCATED_SERVER_SHARE
        place = replace(_place(recipe.engine, server_devices, trainer_threads), memory_share=share)
        colocated_servers.append(place)

    return Placement(
        trainers=trainers,
        threads_alone=_place(recipe.trainer, devices.trainers[0], max(1, cores // ranks)).threads,
        engines=engines,
        evaluators=[_with_neighbours(place, engines) for place in evaluators],
        cores=cores,
        has_adapters=recipe.lora is not None,
        colocated_servers=colocated_servers,
        to_engines=_transport(recipe, trainers, engines),
        to_evaluators="disk" if recipe.cluster.address or recipe.evaluator.is_server else "memory",
    )


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = Path("/sys/fs/cgroup/cpu.max")  # a container often sees more cores than it may use
    if not limit.is_file():
        return cores
    quota, period = limit.read_text().split()
    return cores if quota == "max" else max(1, min(cores, int(quota) // int(period)))


def gains_from_cpu_bf16(model: Path) -> bool:
    """A narrow model's products are so small that casting their inputs costs more than bf16 saves."""
    config = read_config(base_of(model) or model)
    config = config.get("text_config", config)
    return int(config.get("hidden_size") or config.get("n_embd") or 0) >= MIN_BF16_WIDTH


def _preferring_bf16(recipe: Recipe) -> Recipe:
    """A server on a CPU stays in fp32, since how fast its build is in bf16 is unknown."""
    sections: dict[str, WorkerSettings] = {
        "trainer": recipe.trainer,
        "engine": recipe.engine,
        "evaluator": recipe.evaluator,
    }
    if recipe.trainer.dtype == "float32":  # whoever asks for that doesn't want a mismatch either
        return recipe
    changes = {}
    for name, settings in sections.items():
        is_server = isinstance(settings, InferenceSettings) and settings.is_server
        if settings.dtype == "auto" and not is_server:
            changes[name] = settings.model_copy(update={"dtype": "bfloat16"})
    return recipe.model_copy(update=changes)


class _MemoryShares(NamedTuple):
    """What all the engines on one device get of its memory, and what all its evaluators get."""

    engines: float
    evaluators: float


def _memory_shares(device: str, devices: DeviceAssignment) -> _MemoryShares:
    if device == "cpu":
        return _MemoryShares(0.5, 0.25)
    if _count_users(devices.trainers, device):
        return _MemoryShares(0.2, 0.12)
    if _count_users(devices.engines, device) and _count_users(devices.evaluators, device):
        return _MemoryShares(SHARED_GPU_SHARE, 0.22)
    return _MemoryShares(DEDICATED_GPU_SHARE, DEDICATED_GPU_SHARE)


def _count_users(workers: list[Devices], device: str) -> int:
    return sum(device in devices for devices in workers)


def _place_engines(
    settings: InferenceSettings, workers: list[Devices], threads: int, total_share: Callable[[str], float]
) -> list[WorkerPlacement]:
    """`total_share` is what they get of a device together."""
    places = []
    for index, devices in enumerate(workers):
        default_share = min(total_share(device) / _count_users(workers, device) for device in devices)
        url = settings.urls[index] if settings.urls else ""
        place = _place(settings, devices, threads)
        places.append(replace(place, memory_share=settings.memory_share or default_share, url=url))
    return places


def _with_neighbours(place: WorkerPlacement, others: list[WorkerPlacement]) -> WorkerPlacement:
    most_held = 0.0
    for gpu in place.gpus:
        held = sum(other.memory_share for other in others if gpu in other.gpus)
        most_held = max(most_held, held)
    return replace(place, neighbours_share=most_held)


def _place(settings: WorkerSettings, devices: Devices, threads: int) -> WorkerPlacement:
    gpus = tuple(gpu_number(device) for device in devices if device != "cpu")
    is_attached = isinstance(settings, InferenceSettings) and bool(settings.urls)
    dtype = settings.dtype
    if dtype == "auto":
        dtype = "bfloat16" if gpus or is_attached else "float32"
    if is_attached:
        threads = 1
    elif settings.threads:
        threads = settings.threads
    elif gpus:
        threads = min(threads, MAX_THREADS_BESIDE_GPU)
    return WorkerPlacement(devices[0], dtype, threads, gpus=gpus)


def _transport(recipe: Recipe, trainers: list[WorkerPlacement], engines: list[WorkerPlacement]) -> Transport:
    engine = recipe.engine
    trainer_gpus = {gpu for place in trainers for gpu in place.gpus}
    on_gpus = bool(trainer_gpus)
    obstacle = None
    if engine.kind == "vllm" and not on_gpus:
        obstacle = "vLLM takes a broadcast only over NCCL, and the trainer has no GPU"
    elif any(bool(place.gpus) != on_gpus for place in engines if not place.url):
        obstacle = "the trainer and the engines must all be on GPUs, or all on CPUs"
    elif any(trainer_gpus.intersection(place.gpus) for place in engines):
        obstacle = "NCCL can't send from a GPU to itself"
    if engine.weights == "broadcast" and obstacle:
        raise InputError(f'engine.weights can\'t be "broadcast": {obstacle}. Leave the key out.')
    if engine.weights != "auto":
        return engine.weights
    if not (engine.is_server or recipe.cluster.address):
        return "memory"
    if obstacle or (engine.is_server and (recipe.lora or not on_gpus)):
        return "disk"
    return "broadcast"
