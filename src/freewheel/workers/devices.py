"""Assigns devices to the workers, and refuses a recipe that needs more than there are."""

from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import TypeAlias

from freewheel.config.recipe import Recipe
from freewheel.config.sections.workers import InferenceSettings, WorkerSettings
from freewheel.errors import InputError

Devices: TypeAlias = tuple[str, ...]
"""The devices of one worker, such as `("cuda:2", "cuda:3")`."""


@dataclass(frozen=True)
class DeviceAssignment:
    """The devices of each worker. Threads and memory are shared out once it is known who shares a device."""

    trainers: list[Devices]
    engines: list[Devices]
    colocated_servers: list[Devices]
    evaluators: list[Devices]


def assign_devices(recipe: Recipe, gpus: int, *, evaluates: bool) -> DeviceAssignment:
    assigner = _Assigner(recipe, gpus)
    trainers = assigner.for_trainers()
    trainer_gpus = set(chain.from_iterable(trainers)) - {"cpu"}
    free = [device for device in assigner.found if device not in trainer_gpus]
    offered_to_engines = recipe.engine.devices or free or assigner.found
    engines = assigner.for_engines(offered_to_engines, has_spare=bool(recipe.engine.devices or free))
    colocated_servers = assigner.for_colocated_servers(trainers)
    evaluators = assigner.for_evaluators(engines, offered_to_engines, evaluates=evaluates)
    return DeviceAssignment(trainers, engines, colocated_servers, evaluators)


def gpu_number(device: str) -> int:
    return int(device.removeprefix("cuda:"))


class _Assigner:
    """Holds what the choices for all roles depend on: the recipe, and the GPUs that there are."""

    def __init__(self, recipe: Recipe, gpus: int) -> None:
        self.found = [f"cuda:{index}" for index in range(gpus)] or ["cpu"]
        self._recipe = recipe
        self._gpus = gpus
        self._colocates_servers = recipe.colocates and recipe.engine.is_server and not recipe.engine.urls
        if recipe.cluster.address:
            self._available = f"the run has {gpus} of the cluster's GPUs (cluster.gpus)"
        else:
            self._available = f"torch sees {gpus} CUDA devices here"

    def for_trainers(self) -> list[Devices]:
        settings = self._recipe.trainer
        trainers = self._assign("trainer", settings, settings.ranks, 1, self.found[: settings.ranks])
        if len({device == "cpu" for (device,) in trainers}) > 1:
            raise InputError(f"trainer.devices mixes CPUs and GPUs: {settings.devices}. Name one kind.")
        return trainers

    def for_engines(self, offered: list[str], *, has_spare: bool) -> list[Devices]:
        recipe = self._recipe
        settings = recipe.engine
        width = settings.tensor_parallel
        if settings.urls:
            count = len(settings.urls)
        elif settings.workers is not None:
            count = settings.workers
        elif not has_spare and recipe.colocates and (self._colocates_servers or recipe.trainer.ranks > 1):
            count = 0  # the trainer's devices do all the generating
        else:
            count = max(1, len(offered) // width)
        if recipe.cluster.address and offered[0] != "cpu" and not (settings.devices or settings.urls):
            self._check_enough("engine", count * width, len(offered))
        return self._assign("engine", settings, count, width, offered)

    def for_colocated_servers(self, trainers: list[Devices]) -> list[Devices]:
        if not self._colocates_servers:
            return []
        ranks = len(trainers)
        width = self._recipe.engine.tensor_parallel
        if ranks % width:
            raise InputError(
                f"trainer.workers ({ranks}) must be a multiple of engine.tensor_parallel ({width}) "
                'for servers to share its devices. Change one, or set schedule.mode = "async".'
            )
        devices = tuple(chain.from_iterable(trainers))
        return [devices[first : first + width] for first in range(0, ranks, width)]

    def for_evaluators(
        self, engines: list[Devices], offered_to_engines: list[str], *, evaluates: bool
    ) -> list[Devices]:
        settings = self._recipe.evaluator
        width = settings.tensor_parallel
        count = len(settings.urls) or settings.workers or len(settings.devices) // width or 1
        candidates = [] if self._recipe.engine.urls else list(chain.from_iterable(engines))
        if len(candidates) < width:
            candidates = offered_to_engines
        if len(candidates) < width:
            candidates = self.found
        return self._assign("evaluator", settings, count if evaluates else 0, width, candidates[-width:])

    def _assign(
        self, section: str, settings: WorkerSettings, count: int, width: int, default: list[str]
    ) -> list[Devices]:
        """`width` devices for each of `count` workers. Attached servers have their own, elsewhere."""
        if isinstance(settings, InferenceSettings) and settings.urls:
            return [("cpu",)] * count
        devices = settings.devices or default
        for device in devices:
            if device != "cpu" and gpu_number(device) >= self._gpus:
                raise InputError(
                    f"{section}.devices names {device}, but {self._available}. "
                    "Leave the key out to have devices found."
                )
        if count and "cpu" not in devices:
            self._check_enough(section, count if section == "trainer" else width, len(set(devices)))
        in_turn = cycle(devices)
        return [tuple(islice(in_turn, width)) for _ in range(count)]

    def _check_enough(self, section: str, needed: int, offered: int) -> None:
        if needed <= offered:
            return
        keys = f"{section}.workers"
        if section != "trainer":
            keys += f" or {section}.tensor_parallel"
        raise InputError(
            f"The {section} needs {needed} GPUs and can have {offered}: {self._available}. Lower {keys}."
        )
