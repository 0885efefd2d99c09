"""Opens the place where a run's workers will live: this machine, or a Ray cluster."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from freewheel.cache import cache_root
from freewheel.config.recipe import Recipe
from freewheel.config.sections.model import TINY, TINY_MOE
from freewheel.config.sections.workers import EngineSettings
from freewheel.runtime.cluster import join_cluster
from freewheel.runtime.local import LocalRuntime, on_this_machine
from freewheel.runtime.memory import KEEP_FREED_MEMORY
from freewheel.runtime.protocol import Setup
from freewheel.runtime.ray_runtime import RayRuntime
from freewheel.workers.manager import ERRANDS, TRAINER, WorkerManager
from freewheel.workers.placement import Hardware, place_workers
from freewheel.workers.resources import seat_workers

SETUP = Setup(
    preload=[service.partition(":")[0] for service in (ERRANDS, TRAINER)],
    environment={
        # Workers only read local folders.
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "USE_HUB_KERNELS": "0",
        "TRANSFORMERS_VERBOSITY": "error",
        "TOKENIZERS_PARALLELISM": "false",
        # Asking CUDA itself whether there is a GPU would make it unusable after the fork.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        "GLIBC_TUNABLES": KEEP_FREED_MEMORY,
        # By default an idle OpenMP thread spins for milliseconds. On a busy machine it then holds the core
        # that the thread it waits for needs, at every operation. The second is for LLVM's and Intel's OpenMP.
        "GOMP_SPINCOUNT": "1000",
        "KMP_BLOCKTIME": "0",
    },
)


@asynccontextmanager
async def hire(recipe: Recipe, *, only_plays: bool = False) -> AsyncIterator[WorkerManager]:
    """Every worker is gone when the block ends."""
    evaluates = only_plays or bool(recipe.eval)
    recipe = _without_training(recipe) if only_plays else recipe
    if not recipe.cluster.address:
        async with LocalRuntime(SETUP) as here:
            yield WorkerManager(here, on_this_machine, recipe, None, evaluates)
        return
    async with join_cluster(recipe.cluster) as cluster:
        nodes = cluster.nodes
        gpus = sum(gpus for _, gpus in nodes) if recipe.cluster.gpus is None else recipe.cluster.gpus
        # Half of a node, since environments' workers need cores too.
        cores = max(1, min((cpus for cpus, own in nodes if own or not gpus), default=2) // 2)
        placement, bundles = seat_workers(place_workers(recipe, Hardware(cores, gpus), evaluates=evaluates))
        if only_plays and not recipe.warm_start:
            bundles = [
                bundle
                for bundle in bundles
                if bundle.name in {place.bundle for place in placement.evaluators}
            ]
        open_runtime = partial(RayRuntime.open, cluster, _forwarded(recipe))
        async with open_runtime(SETUP, bundles) as runtime:
            if not only_plays:
                await runtime.check_shared(Path(str(recipe.run.dir)), "run.dir", is_written=True)
            if recipe.warm_start or recipe.model.name in (TINY, TINY_MOE):
                await runtime.check_shared(cache_root(), "The cache (FREEWHEEL_CACHE)", is_written=True)
            yield WorkerManager(runtime, open_runtime, recipe, placement, evaluates)


def _without_training(recipe: Recipe) -> Recipe:
    """So that scoring a model takes no more devices than it uses."""
    alone = {} if recipe.warm_start else {"workers": 1, "devices": recipe.trainer.devices[:1]}
    engine = EngineSettings(workers=0, devices=recipe.engine.devices)
    return recipe.model_copy(update={"trainer": recipe.trainer.model_copy(update=alone), "engine": engine})


def _forwarded(recipe: Recipe) -> dict[str, str]:
    """The variables that workers need from the controller's environment. No others leave it."""
    rewards = [each.reward for each in (*recipe.source, *recipe.eval)]
    judges = [judge for each in rewards for judge in (each.judge, each.audit_judge) if judge]
    keys = [recipe.engine.api_key_env, recipe.evaluator.api_key_env, *(each.api_key_env for each in judges)]
    keys += [
        name
        for each in (*recipe.source, *recipe.eval)
        for server in each.mcp
        for name in (server.api_key_env, *server.variables)
    ]
    keys += [name for each in (*recipe.source, *recipe.eval) for name in each.variables]
    names = ["FREEWHEEL_CACHE", *recipe.cluster.variables, *filter(None, keys)]
    return {name: os.environ[name] for name in names if name in os.environ}
