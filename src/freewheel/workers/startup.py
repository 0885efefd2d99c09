"""Opens the place where a run's workers will run: this machine, or a Ray cluster."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from freewheel.cache import cache_root
from freewheel.config.recipe import Recipe
from freewheel.config.sections.model import TINY, TINY_MOE
from freewheel.config.sections.workers import EngineSettings
from freewheel.runtime.local import LocalRuntime, on_this_machine
from freewheel.runtime.logs import WorkerLogs
from freewheel.runtime.memory import KEEP_FREED_MEMORY
from freewheel.runtime.protocol import Setup
from freewheel.runtime.ray.cluster import Cluster, join_cluster
from freewheel.runtime.ray.runtime import RayRuntime
from freewheel.workers.api import MODEL_TOOLS, TRAINER
from freewheel.workers.manager import WorkerManager
from freewheel.workers.placement import Hardware, place_workers
from freewheel.workers.resources import assign_bundles

SETUP = Setup(
    preload=[MODEL_TOOLS.module, TRAINER.module],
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
async def open_workers(
    recipe: Recipe, *, inference_only: bool = False, seed_offset: int = 0, allows_cpu_bf16: bool = True
) -> AsyncIterator[WorkerManager]:
    """Every worker is gone when the block ends.

    `seed_offset` keeps the engines of a resumed run from drawing the numbers that they drew before.
    A run that began in fp32 sets `allows_cpu_bf16` to false, so that its steps replay exactly.
    """
    evaluates = inference_only or bool(recipe.eval)
    if inference_only:
        recipe = _without_training(recipe)
    logs = WorkerLogs()
    if not recipe.cluster.address:
        async with LocalRuntime(SETUP, logs) as local:
            open_local = partial(on_this_machine, logs=logs)
            yield WorkerManager(
                local,
                open_local,
                recipe,
                None,
                evaluates=evaluates,
                seed_offset=seed_offset,
                allows_cpu_bf16=allows_cpu_bf16,
            )
        return
    async with join_cluster(recipe.cluster, ports_are_open=recipe.rollout.workers > 0) as cluster:
        hardware = _cluster_hardware(cluster, recipe.cluster.gpus)
        placement, bundles = assign_bundles(place_workers(recipe, hardware, evaluates=evaluates))
        if inference_only and not recipe.warm_start:
            used = {place.bundle for place in placement.evaluators}
            bundles = [bundle for bundle in bundles if bundle.name in used]
        open_runtime = partial(RayRuntime.open, cluster, _forwarded_variables(recipe), logs=logs)
        async with open_runtime(SETUP, bundles) as runtime:
            if not inference_only:
                await runtime.check_shared(Path(str(recipe.run.dir)), "run.dir", is_written=True)
            if recipe.warm_start or recipe.model.name in (TINY, TINY_MOE):
                await runtime.check_shared(cache_root(), "The cache (FREEWHEEL_CACHE)", is_written=True)
            yield WorkerManager(
                runtime, open_runtime, recipe, placement, evaluates=evaluates, seed_offset=seed_offset
            )


def _cluster_hardware(cluster: Cluster, gpus: int | None) -> Hardware:
    nodes = cluster.nodes
    if gpus is None:
        gpus = sum(node.gpus for node in nodes)
    smallest_node = min((node.cpus for node in nodes if node.gpus or not gpus), default=2)
    # Half of a node, since environments' workers need cores too.
    return Hardware(max(1, smallest_node // 2), gpus)


def _without_training(recipe: Recipe) -> Recipe:
    """The recipe with as few workers as scoring a model needs, so that it takes no spare devices."""
    trainer = recipe.trainer
    if not recipe.warm_start:
        one_rank = dict.fromkeys(("workers", "replicas", "context_parallel", "expert_parallel"), 1)
        trainer = trainer.model_copy(update=one_rank | {"devices": trainer.devices[:1]})
    engine = EngineSettings(workers=0, devices=recipe.engine.devices)
    return recipe.model_copy(update={"trainer": trainer, "engine": engine})


def _forwarded_variables(recipe: Recipe) -> dict[str, str]:
    """The variables that workers need from the controller's environment. No others leave it."""
    names = ["FREEWHEEL_CACHE", *recipe.cluster.variables]
    names += [recipe.engine.api_key_env, recipe.evaluator.api_key_env]
    for source in recipe.played:
        names += source.variables
        for server in source.mcp:
            names += [server.api_key_env, *server.variables]
    return {name: os.environ[name] for name in names if name and name in os.environ}
