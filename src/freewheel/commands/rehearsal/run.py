"""The order of a rehearsal's links, from the cheapest to the dearest, and what each of them needs."""

import os
import shutil
from contextlib import AsyncExitStack, closing
from functools import partial
from pathlib import Path

from freewheel.commands.rehearsal import engines, nodes, training
from freewheel.commands.rehearsal.links import Caution, Link, LinkTrials, Outcome
from freewheel.commands.train.prepare import prepare_run
from freewheel.config.recipe import Recipe
from freewheel.controller.wiring import wire_rollout_workers
from freewheel.model.folder import find_model
from freewheel.monitoring.progress import Progress
from freewheel.monitoring.watchdog import LoopGuard
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.interrupts import run_interruptibly
from freewheel.startup.pinned_model import pin_revision
from freewheel.startup.run_context import RunContext
from freewheel.store.files import locked
from freewheel.store.folder import RunFolder
from freewheel.store.run_store import RunStore
from freewheel.weight_sync.snapshot_pool import SnapshotPool
from freewheel.workers.restarts import PlannedRestart, RestartPolicy
from freewheel.workers.supervised import SupervisedWorkers

RUN_FOLDER = Link("run folder", "Choose another run.dir.")
START = Link("start", "")
"""Its errors are those of `freewheel train`, which name their keys."""
ROLLOUT_WORKERS = Link(
    "rollout workers",
    "Install what the environments need on their nodes, or play episodes in the controller with "
    "rollout.workers = 0.",
)


def run_rehearsal(recipe: Recipe, timeout: float) -> list[Outcome]:
    """`timeout` is each link's. It doesn't count the model's download."""
    recipe = _for_rehearsal(pin_revision(recipe))
    if recipe.model.is_on_hub:
        find_model(recipe.model.name, recipe.model.revision)
    with LoopGuard() as guard:
        return run_interruptibly(_rehearse(recipe, timeout, guard))


def _for_rehearsal(recipe: Recipe) -> Recipe:
    """A warm start may take hours, and changes no link."""
    changes: dict[str, object] = {"warm_start": None}
    for name, settings in (("engine", recipe.engine), ("evaluator", recipe.evaluator)):
        if settings.verify_sync == "auto":
            changes[name] = settings.model_copy(update={"verify_sync": "full"})
    return recipe.model_copy(update=changes)


async def _rehearse(recipe: Recipe, timeout: float, guard: LoopGuard) -> list[Outcome]:
    with Progress(0, stderr=True) as progress:
        trials = LinkTrials(timeout, progress, guard)
        async with AsyncExitStack() as cleanup:
            await _Rehearsal(recipe, trials, cleanup).run()
            trials.expect_end_of("cleaning up", timeout)
    return trials.outcomes


class _NoRestarts(RestartPolicy):
    """What a run would survive by a restart is a finding here."""

    def count_restart(self, name: str, cause: Exception) -> None:
        if not isinstance(cause, PlannedRestart):
            raise cause


class _Rehearsal:
    """Builds what a run builds, around a scratch folder. Each attribute exists once its link has held."""

    _run_store: RunStore
    _context: RunContext
    _workers: SupervisedWorkers

    def __init__(self, recipe: Recipe, trials: LinkTrials, cleanup: AsyncExitStack) -> None:
        self._recipe = recipe
        self._trials = trials
        self._cleanup = cleanup

    async def run(self) -> None:
        trials = self._trials
        if not await trials.run(RUN_FOLDER, self._open_folder):
            return
        if not await trials.run(START, self._prepare, more_seconds=self._recipe.cluster.wait):
            return
        if await self._try_nodes() and await trials.run(training.TRAINER, self._start_workers):
            await self._try_workers()

    async def _try_nodes(self) -> bool:
        """Whether the workers can be expected to start. Most can, even if versions differ."""
        trials = self._trials
        cluster = nodes.Nodes(self._context)
        await trials.run(nodes.VERSIONS, cluster.compare_versions)
        share_files = partial(cluster.share_files, self._run_store.folder.path / "nodes")
        shares_files = await trials.run(nodes.SHARED_FOLDER, share_files, needs=cluster.are_reached)
        connects = await trials.run(nodes.PORTS, cluster.connect, needs=cluster.are_reached)
        await cluster.close()
        return shares_files and connects

    async def _try_workers(self) -> None:
        recipe = self._recipe
        trials = self._trials
        trainer = training.Training(self._context, self._workers)
        samplers = engines.Engines(self._context, self._workers, self._run_store.journal)
        for axis in recipe.trainer.mesh.axes:
            await trials.run(training.collectives_link(axis), partial(trainer.try_collectives, axis))

        if recipe.rollout.workers:
            await trials.run(ROLLOUT_WORKERS, self._start_rollout_workers)

        servers = [settings for settings in (recipe.engine, recipe.evaluator) if settings.is_server]
        launching = sum(settings.startup_timeout for settings in servers if not settings.urls)
        are_up = await trials.run(engines.ENGINES, samplers.start, more_seconds=launching)
        if recipe.engine.is_server and self._workers.engines:
            are_up = await trials.run(engines.SERVER_VERSIONS, samplers.compare_server_versions, needs=are_up)
        are_synced = await trials.run(samplers.sync_link("weight sync"), samplers.sync, needs=are_up)
        agree = await trials.run(engines.MISMATCH, samplers.compare, needs=are_synced)
        changed_weights = samplers.sync_link("changed weights")
        follow = await trials.run(changed_weights, samplers.sync_changed_weights, needs=agree)
        await trials.run(engines.LONGEST_PROMPT, samplers.prefill_longest, needs=follow)

        has_stepped = await trials.run(training.LONGEST_STEP, trainer.step_at_longest)
        save_checkpoint = partial(trainer.save_checkpoint, self._run_store.folder.path / "checkpoint")
        await trials.run(training.CHECKPOINT, save_checkpoint, needs=has_stepped)

        if samplers.has_changed_weights and not recipe.lora and any(settings.urls for settings in servers):
            await trials.run(engines.SERVERS_RESTORED, samplers.restore_servers, needs=follow)
            if trials.outcomes[-1].status == "skipped":
                seen = f"They may hold weights with noise in them. {engines.SERVERS_RESTORED.advice}"
                trials.outcomes[-1] = Outcome(engines.SERVERS_RESTORED.name, "warning", seen=seen)

    async def _open_folder(self) -> str:
        """The scratch folder lies where the run's would, so that it is on the same storage."""
        folder = RunFolder(Path(str(self._recipe.run.dir)))
        if not folder.is_run:
            folder.check_unused()
        nearest = next(path for path in (folder.path, *folder.path.parents) if path.is_dir())
        scratch = nearest / f".rehearsal-{os.urandom(4).hex()}"
        self._cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        self._cleanup.enter_context(locked(scratch))
        self._run_store = self._cleanup.enter_context(closing(RunStore(RunFolder(scratch))))
        if folder.is_run:
            return Caution(f"{folder.path} holds a run, so `freewheel train` would refuse it.")
        return f"{shutil.disk_usage(scratch).free / 1e9:,.0f} GB are free in {nearest}"

    async def _prepare(self) -> str:
        recipe = self._recipe
        self._context, _ = await prepare_run(recipe, None, self._trials.progress, self._cleanup)
        self._trials.workers = lambda: self._context.manager.workers
        place = f"the Ray cluster at {recipe.cluster.address}" if recipe.cluster.address else "this machine"
        return f"the model was found, and the environments run on {place}"

    async def _start_workers(self) -> str:
        context = self._context
        run_store = self._run_store
        started = await context.start_workers()
        self._workers = SupervisedWorkers(
            self._recipe,
            context.manager,
            started,
            run_store,
            _NoRestarts(0, run_store.journal),
            SnapshotPool(run_store.folder.path / "weights"),
            engines.NoEvaluation(),
            starts_at_zero=True,
        )
        self._cleanup.callback(self._workers.publisher.close)
        await started.trainer.ping()
        await self._cleanup.enter_async_context(self._trials.supervising(self._workers.trainer))
        notices = await self._workers.trainer.notices()
        return Caution("\n".join(notices.values())) if notices else f"ranks: {len(started.trainer.ranks)}"

    async def _start_rollout_workers(self) -> str:
        restarts = _NoRestarts(0, self._run_store.journal)
        pool = wire_rollout_workers(self._context, self._run_store, self._workers.router, restarts)
        assert pool is not None
        self._cleanup.push_async_callback(pool.stop)
        await run_concurrently(pool.wait_until_ready(), beside=[pool.run()])
        return f"started: {self._recipe.rollout.workers}"
