"""Before any episode is played, checks that each engine agrees with the trainer."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from freewheel.engines.protocol import Engine, EngineLost
from freewheel.monitoring.mismatch import TEXT, MismatchCheck
from freewheel.runtime.concurrency import run_concurrently
from freewheel.startup.run_context import RunContext
from freewheel.workers.placement import WorkerPlacement
from freewheel.workers.supervised import SupervisedWorkers


def mismatch_check(context: RunContext, place: WorkerPlacement) -> MismatchCheck:
    recipe = context.recipe
    return MismatchCheck(
        context.model.renderer.vocabulary.encode(TEXT),
        context.token_limit,
        recipe.rollout.temperature,
        dtypes=(place.dtype, context.manager.known_placement.trainer.dtype),
        limit=recipe.health.max_mismatch,
        replays_routes=recipe.trainer.routing_replay,
        top_k=recipe.rollout.support_limit,
        top_p=recipe.rollout.top_p,
    )


async def check_engines(context: RunContext, workers: SupervisedWorkers, version: int) -> None:
    """Raises `RunError` on a mismatch. `version` must have been published."""
    recipe = context.recipe
    placement = context.manager.known_placement

    async def check(name: str, place: WorkerPlacement, live_engine: Callable[[], Awaitable[Engine]]) -> None:
        mismatch = mismatch_check(context, place)
        while True:
            with suppress(EngineLost):  # its replacement is checked
                await mismatch.run(name, await live_engine(), workers.trainer.logprobs)
                return

    async def last_colocated_engine() -> Engine:
        engines = await workers.colocation.start_generating(version)
        return engines[-1]

    checks = [
        check(supervisor.worker.name, place, supervisor.wait_until_synced)
        for supervisor, place in zip(workers.engines, placement.engines, strict=True)
    ]
    await run_concurrently(*checks)
    several_ranks_generate = recipe.colocates and len(placement.trainers) > 1
    if not workers.engines or placement.colocated_servers or several_ranks_generate:
        places = placement.colocated_servers or placement.trainers
        await check("lent engine", places[-1], last_colocated_engine)
        await workers.colocation.stop_generating()
