"""Reserves a place for each rollout worker."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from freewheel.config.recipe import Recipe
from freewheel.config.sections.rollout import PlaySettings
from freewheel.playing.api import ROLLOUT_WORKER
from freewheel.rollout.task_source import TaskSource
from freewheel.runtime.protocol import OpenRuntime, ResourceBundle, Runtime, Setup
from freewheel.workers.resources import worker_name


def rollout_worker_names(recipe: Recipe) -> list[str]:
    count = recipe.rollout.workers
    return [worker_name("rollout worker", index, count) for index in range(count)]


async def open_rollout_runtime(
    recipe: Recipe,
    sources: Sequence[TaskSource[PlaySettings]],
    open_runtime: OpenRuntime,
    cleanup: AsyncExitStack,
) -> Runtime | None:
    """A worker's environments run beside it, so its bundle has a core for each of their workers too."""
    if not recipe.rollout.workers:
        return None
    hosts = {played.host for source in sources for played in source.roles.values()}
    cpus = 1 + sum(host.settings.tool_workers for host in hosts)
    bundles = [ResourceBundle(name, cpus) for name in rollout_worker_names(recipe)]
    runtime = await cleanup.enter_async_context(open_runtime(Setup([ROLLOUT_WORKER.module]), bundles))
    await runtime.check_shared(Path(str(recipe.run.dir)), "run.dir", is_written=True)
    return runtime
