"""Every sensible way to share devices between trainers and engines, each with its forecast."""

import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

from freewheel.commands.plan.costs import Costs
from freewheel.commands.plan.memory import Memory, ModelSize, estimate
from freewheel.commands.plan.simulation import Forecast, Mode, Simulation, Split
from freewheel.commands.plan.traffic import Links, Traffic, TrainingTime
from freewheel.commands.plan.workload import Workload
from freewheel.config.mesh import Mesh
from freewheel.config.recipe import Recipe
from freewheel.config.sections.workers import (
    COLOCATED_SERVER_SHARE,
    DEDICATED_GPU_SHARE,
    SHARED_GPU_SHARE,
    USABLE_SHARE,
)
from freewheel.errors import InputError

MODES: tuple[Mode, ...] = ("sync", "async", "hybrid")
EVERY_SPLIT_UP_TO = 8
TRAINER_SHARES = (1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
EPISODES_FOR_A_POOL = 100_000


@dataclass(frozen=True)
class Option:
    """A split with its predicted speed and memory: one row of the plan."""

    split: Split
    forecast: Forecast
    memory: Memory
    too_large: str | None
    """The first of its parts that does not fit."""


def compare_splits(
    recipe: Recipe,
    costs: Costs,
    workload: Workload,
    links: Links,
    *,
    devices: int,
    device_gb: float,
    trainers: list[int],
    steps: int,
) -> list[Option]:
    """Compare ways to split the devices between trainers and engines.

    With no `trainers`, every count of them is tried, or on many devices a few shares.
    """
    width = recipe.engine.tensor_parallel
    size = ModelSize.of_recipe(recipe)
    _check_mesh(recipe.trainer.mesh, size)
    if any(not 1 <= count <= devices for count in trainers):
        raise InputError(f"--trainers must be from 1 to the {devices} of --devices.")
    fewest = recipe.trainer.mesh.fewest_ranks
    if devices < fewest or any(count % fewest for count in trainers):
        raise InputError(
            f"The trainer's replicas, context_parallel and expert_parallel need a multiple of {fewest} "
            "ranks. Change those, or --devices or --trainers."
        )
    unit = math.lcm(width, fewest)
    shares = [max(1, round(devices * share / unit)) * unit for share in TRAINER_SHARES]
    every_count = list(range(fewest, devices + 1, fewest))
    counts = trainers or (every_count if devices <= EVERY_SPLIT_UP_TO else shares)
    counts = sorted({min(count, every_count[-1]) for count in counts})
    splits = []
    for count in counts:
        engines = (devices - count) // width
        for mode in MODES:
            can_generate = engines > 0 if mode == "async" else count % width == 0
            if can_generate:
                splits.append(Split(mode, count, engines))
    if not splits:
        raise InputError(
            f"No split of {devices} devices has room for an engine of {width} (engine.tensor_parallel)."
        )
    simulate = partial(_simulate, recipe, costs, workload, size, links, steps)
    if len(splits) * steps * recipe.trainer.batch_size < EPISODES_FOR_A_POOL:
        forecasts = list(map(simulate, splits))
    else:
        with ProcessPoolExecutor(
            min(len(splits), os.cpu_count() or 1), multiprocessing.get_context("fork")
        ) as pool:
            forecasts = list(pool.map(simulate, splits))
    options = []
    for split, forecast in zip(splits, forecasts, strict=True):
        memory = estimate(recipe, size, split.trainers)
        options.append(Option(split, forecast, memory, _too_large(recipe, split, memory, device_gb)))
    return options


def _check_mesh(mesh: Mesh, size: ModelSize) -> None:
    """A trainer would refuse these, but only once it has its devices."""
    if mesh.context > size.heads:
        raise InputError(
            f"trainer.context_parallel is {mesh.context}, but each rank needs one of the model's "
            f"{size.heads} query heads. Lower it."
        )
    if mesh.experts > 1 and not size.expert_count:
        raise InputError("trainer.expert_parallel: the model has no experts. Set it to 1.")
    if size.expert_count % mesh.experts:
        raise InputError(
            f"trainer.expert_parallel is {mesh.experts}, but a layer has {size.expert_count} experts. "
            "Choose a divisor of that."
        )


def _too_large(recipe: Recipe, split: Split, memory: Memory, device_gb: float) -> str | None:
    engine = recipe.engine
    engine_share = engine.memory_share or (SHARED_GPU_SHARE if recipe.eval else DEDICATED_GPU_SHARE)
    if memory.trainer > USABLE_SHARE * device_gb:
        return "trainer"
    if split.engines and memory.engine > engine_share * device_gb:
        return "engine"
    if split.mode == "async":
        return None
    if memory.colocated > USABLE_SHARE * device_gb:
        return "colocated engine"
    launches_server = engine.is_server and not engine.urls
    if launches_server and memory.engine > (engine.lent_share or COLOCATED_SERVER_SHARE) * device_gb:
        return "colocated server"
    return None


def _simulate(
    recipe: Recipe, costs: Costs, workload: Workload, size: ModelSize, links: Links, steps: int, split: Split
) -> Forecast:
    training = TrainingTime(recipe, Traffic.of(recipe, size, split.trainers), links)
    return Simulation(recipe, costs, workload, split, steps, training).run()
