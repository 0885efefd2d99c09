"""The controller's own CPU time for a turn, with rollout workers and without.

Everything in the controller is real: the scheduler, the router, the store, each step's plan and metrics, and
the calls to engines and ranks. The engines answer at once, and the ranks only take in their share. One
process stands for all the engines, and one for all the ranks. The environment runs where its episode does.
"""

import argparse
import asyncio
import gc
import os
import pickle
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import freewheel as fw
from freewheel.chat.formats.hermes import format_call
from freewheel.config.loading import load_recipe
from freewheel.config.recipe import Recipe
from freewheel.config.sections.cluster import ClusterSettings
from freewheel.controller.group_tasks import GroupTasks
from freewheel.controller.rollout_loop import RolloutLoop
from freewheel.controller.step_plan import plan_step
from freewheel.engines.peer_requests import PeerRequests
from freewheel.engines.protocol import Completion
from freewheel.engines.remote import WorkerEngine
from freewheel.engines.router import Router
from freewheel.model.tiny_tokenizer import save_tiny_tokenizer
from freewheel.monitoring.failures import FailureMonitor
from freewheel.monitoring.step_reporter import StepClock, StepReporter
from freewheel.monitoring.usage import UsageCounter
from freewheel.playing.placement import open_rollout_runtime
from freewheel.playing.pool import RolloutWorkers
from freewheel.playing.turn_logs import TurnLogs
from freewheel.records import Snapshot, StepRecord, StepResult, Trace
from freewheel.rollout.task_source import TaskSources
from freewheel.runtime.cluster import join_cluster
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.interrupts import run_interruptibly
from freewheel.runtime.local import on_this_machine
from freewheel.runtime.protocol import OpenRuntime, ResourceBundle, Setup
from freewheel.runtime.ray_runtime import RayRuntime
from freewheel.runtime.service import Service, ServiceSpec
from freewheel.schedule.scheduler import RunShape, Scheduler
from freewheel.startup.starting_model import ModelInfo
from freewheel.store.folder import RunFolder
from freewheel.store.run_store import RunStore
from freewheel.trainer.shares import episodes_of_rank
from freewheel.workers.restarts import RestartPolicy
from freewheel.workers.services.fetching import fetch_share
from freewheel.workers.trainer_group import TrainerGroup
from freewheel.workers.watcher import HEARTBEATS_A_SECOND, WorkerWatcher

HERE = Path(__file__).absolute()
GROUP_SIZE = 8
LARGE_ENGINES = 192
LARGE_RANKS = 256
LARGE_WORKERS = LARGE_ENGINES + LARGE_RANKS
IDLE_WORKERS = 32
IDLE_SECONDS = 5.0
CALL = format_call("count", {"step": 1})
LETTERS = "abcdefghijklmnopqrstuvwxyz "


class Counting(fw.Env):
    """Every result is different, so that nothing can be remembered from an earlier turn."""

    safe_to_replay = True  # so its turns are logged

    @classmethod
    def tasks(cls, split: str, options: dict[str, Any]) -> list[dict[str, Any]]:
        return [{"question": f"Count up from {number}."} for number in range(1000)]

    async def reset(self, task: fw.Task) -> str:
        return str(task["question"])

    @fw.tool
    async def count(self, step: int) -> str:
        """Add to the counter."""
        return random.randbytes(4 + self.options["padding"] // 2).hex()

    async def reward(self, episode: fw.Episode) -> float:
        return episode.id % 2


class InstantEngine(Service):
    """Each turn is some random letters, and then the same call."""

    def __init__(self, letters: list[int], count: int, call: list[int]) -> None:
        self._letters = random.choices(letters, k=2**16)
        self._count = count
        self._call = call
        self._version = 0

    def for_peer(self) -> PeerRequests:
        engine: Any = self
        return PeerRequests(engine)

    async def generate(self, *_: object) -> Completion:
        start = random.randrange(len(self._letters) - self._count)
        tokens = self._letters[start : start + self._count] + self._call
        return Completion(tokens, [-0.1] * len(tokens), [self._version] * len(tokens), "stop")

    async def load(self, snapshot: Snapshot) -> None:
        self._version = snapshot.version

    async def forget(self, conversations: list[int]) -> None:
        pass

    async def cancel(self, request_id: int) -> None:
        pass


class InstantRanks(Service):
    """Of each step's calls, it reads the share of one: the first rank's, which comes last."""

    def __init__(self, recipe: Recipe) -> None:
        self._mesh = recipe.trainer.mesh
        self._calls = 0

    async def step(self, record: StepRecord, share: object) -> StepResult:
        return StepResult()

    async def step_from_files(self, pickled_batch: bytes, sent: dict[int, list[Trace]]) -> StepResult:
        self._calls += 1
        if self._calls % self._mesh.ranks == 0:
            batch = pickle.loads(pickled_batch)
            fetch_share(batch, episodes_of_rank(batch.record, 0, self._mesh), sent)
        return StepResult()


@dataclass(frozen=True)
class Workload:
    workers: int
    padding: int
    """The tokens that each turn samples beside its call, and that each result has."""
    ray_address: str
    batch: int = 128
    steps: int = 4
    turns: int = 10
    engines: int = 1
    ranks: int = 1


class Cost(NamedTuple):
    """CPU seconds for each turn, and the bytes that the controller gets from rollout workers for one."""

    controller: float
    heartbeats: float
    """The part of `controller` that it would have spent in that time with no episode running."""
    rollout_workers: float
    received: float
    episode_tokens: float


def recipe_of(workload: Workload, scratch: Path) -> Recipe:
    source = {"name": "vault", "env": f"{HERE}:Counting", "options": {"padding": workload.padding}}
    overrides = {
        "source": [source | {"max_turns": workload.turns, "max_episode_tokens": 10**6}],
        "run.dir": str(scratch),
        "run.steps": workload.steps,
        "rollout.workers": workload.workers,
        "rollout.group_size": GROUP_SIZE,
        "rollout.max_turn_tokens": 10**5,
        "schedule.mode": "async",
        "schedule.stragglers": "wait",
        "trainer.batch_size": workload.batch,
        "trainer.workers": workload.ranks,
    }
    return load_recipe("vault-grpo", overrides)


def cpu_seconds(pids: Sequence[int]) -> float:
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


async def cpu_share(seconds: float = IDLE_SECONDS) -> float:
    """That of this process, while it only waits."""
    started = time.process_time()
    await asyncio.sleep(seconds)
    return (time.process_time() - started) / seconds


async def runtime_at(ray_address: str, cleanup: AsyncExitStack) -> OpenRuntime:
    if not ray_address:
        return on_this_machine
    cluster = await cleanup.enter_async_context(join_cluster(ClusterSettings(address=ray_address)))
    return partial(RayRuntime.open, cluster, {"PYTHONPATH": os.environ["PYTHONPATH"]})


def count_bytes(worker: Any, sizes: list[int]) -> None:
    receive = worker.data_received

    def count_and_receive(data: bytes) -> None:
        sizes.append(len(data))
        receive(data)

    worker.data_received = count_and_receive


async def measure(workload: Workload, scratch: Path) -> Cost:
    recipe = recipe_of(workload, scratch)
    save_tiny_tokenizer(scratch)
    (scratch / "config.json").write_text('{"max_position_embeddings": 1000000}')
    model = ModelInfo.read(scratch, recipe)
    encode = model.renderer.vocabulary.encode
    async with AsyncExitStack() as cleanup:
        open_runtime = await runtime_at(workload.ray_address, cleanup)
        stand_ins = await cleanup.enter_async_context(
            open_runtime(Setup([HERE.stem]), [ResourceBundle("all")])
        )
        turn = (encode(LETTERS), workload.padding, [*encode(CALL), model.renderer.end_of_turn])
        engine: Any = await stand_ins.start("engine", ServiceSpec(f"{HERE.stem}:InstantEngine", turn, {}))
        rank: Any = await stand_ins.start("ranks", ServiceSpec(f"{HERE.stem}:InstantRanks", (recipe,), {}))
        router = Router([WorkerEngine(engine) for _ in range(workload.engines)])
        trainer = TrainerGroup([rank] * workload.ranks, recipe.trainer.mesh)

        task_sources = TaskSources()
        sources = [await task_sources.load(recipe.source[0])]
        await task_sources.start(cleanup, trial=False)
        runners = model.training_runners(recipe, sources)
        store = cleanup.enter_context(closing(RunStore(RunFolder(scratch))))
        journal = store.journal
        runtime = await open_rollout_runtime(recipe, sources, open_runtime, cleanup)
        workers = None
        if runtime:
            restarts = RestartPolicy(0, journal)
            workers = RolloutWorkers(
                recipe, scratch, runners, task_sources.models, runtime, store, router, restarts
            )
            cleanup.push_async_callback(workers.stop)
        shape = RunShape(workload.steps, recipe.groups_per_batch, GROUP_SIZE, False)
        rollouts = RolloutLoop(
            Scheduler(recipe.schedule, shape, {"vault": 1}, time.monotonic),
            runners,
            GroupTasks(runners, store.database, seed=0),
            router,
            store.database,
            journal,
            FailureMonitor(journal, 1, 0),
            turn_logs=TurnLogs(store.turn_logs, journal),
            workers=workers,
        )
        usage = UsageCounter({"vault": ["count"]}, {"vault": []}, store.folder.usage, journal)
        metrics = task_sources.models.metrics
        reporter = StepReporter(recipe, store, router, usage, metrics, lambda _: nullcontext({}), 10**6)

        async def train() -> Cost:
            await asyncio.gather(engine.ping(), rank.ping())
            if workers:
                await workers.wait_until_ready()
            pids = []
            sizes: list[int] = []
            for worker in runtime.workers if runtime else ():
                pids.append(worker.pid)
                count_bytes(worker, sizes)
            idle_share = await cpu_share()
            workers_started = cpu_seconds(pids)
            began = time.monotonic()
            started = time.process_time()
            turns = 0
            tokens = 0
            reporter.start()
            rollouts.publish(0)
            for step in range(1, workload.steps + 1):
                batch = await rollouts.next_batch()
                record = plan_step(recipe, step, batch.episodes, 1, 1.0)
                store.steps.record(record)
                result = await trainer.step_on(record, batch.episodes, scratch)
                await router.load(Snapshot(step, "", step))
                rollouts.publish(step)
                now = time.monotonic()
                reporter.commit(record, batch, result, StepClock(now, now, now))
                reporter.check_batch(step, batch)
                turns += sum(episode.turns for episode in batch.episodes)
                tokens += sum(len(episode.traces[0]) for episode in batch.episodes)
            seconds = time.process_time() - started
            episodes = workload.steps * workload.batch
            assert turns == episodes * workload.turns
            workers_seconds = cpu_seconds(pids) - workers_started
            totals = (seconds, idle_share * (time.monotonic() - began), workers_seconds, sum(sizes))
            return Cost._make([*(total / turns for total in totals), tokens / episodes])

        training = asyncio.ensure_future(train())
        await run_concurrently(training, beside=[rollouts.run(), *([workers.run()] if workers else [])])
    return training.result()


async def idle_seconds(address: str) -> float:
    """The controller's CPU time a second for each worker process that only sends heartbeats."""
    async with AsyncExitStack() as cleanup:
        open_runtime = await runtime_at(address, cleanup)
        runtime = await cleanup.enter_async_context(open_runtime(Setup(), [ResourceBundle("idle")]))
        watcher = WorkerWatcher(stall_seconds=900)

        with_none = await cpu_share()
        for _ in range(IDLE_WORKERS):
            worker: Any = await runtime.start(
                "idle", ServiceSpec("freewheel.runtime.service:Service", (), {})
            )
            watcher.watch(worker, heartbeat_timeout=60, workers=LARGE_WORKERS)
            await worker.ping()
        await asyncio.sleep(1)  # for the first heartbeats, which come early
        return (await cpu_share(3 * LARGE_WORKERS / HEARTBEATS_A_SECOND) - with_none) / IDLE_WORKERS


def median_costs(workloads: Sequence[Workload], repeats: int) -> list[Cost]:
    """They take turns, so that a change in the machine's speed hits all alike."""
    costs: list[list[Cost]] = [[] for _ in workloads]
    for _ in range(repeats):
        for workload, own in zip(workloads, costs, strict=True):
            gc.collect()
            with tempfile.TemporaryDirectory() as scratch:
                own.append(run_interruptibly(measure(workload, Path(scratch))))
    return [Cost(*map(statistics.median, zip(*own, strict=True))) for own in costs]


def compare(paddings: Sequence[int], address: str, repeats: int) -> None:
    print("| Tokens an episode | No workers | With workers | Ratio | Less heartbeats | Bytes | The workers |")
    print("| --- " * 7 + "|")
    for padding in paddings:
        workload = Workload(0, padding, address)
        alone, helped = median_costs([workload, replace(workload, workers=2)], repeats)
        figures = [f"{alone.episode_tokens:,.0f}", f"{alone.controller * 1e6:,.0f} µs"]
        figures += [f"{helped.controller * 1e6:,.0f} µs", f"{helped.controller / alone.controller:.3f}"]
        figures.append(f"{(helped.controller - helped.heartbeats) * 1e6:,.0f} µs")
        figures += [f"{helped.received:,.0f}", f"{helped.rollout_workers * 1e6:,.0f} µs"]
        print(f"| {' | '.join(figures)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--padding", type=int, nargs="+", default=[0, 200, 800])
    parser.add_argument("--large", action="store_true", help="192 engines, 256 ranks and batches of 2,048")
    parser.add_argument("--ray", default="", metavar="ADDRESS", help="of a cluster of this machine's nodes")
    arguments = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HERE.parent)]))
    if not arguments.large:
        compare(arguments.padding, arguments.ray, arguments.repeats)
        return
    workload = Workload(2, 0, arguments.ray, batch=2048, steps=2, engines=LARGE_ENGINES, ranks=LARGE_RANKS)
    (cost,) = median_costs([workload], arguments.repeats)
    print(
        f"A turn takes the controller {(cost.controller - cost.heartbeats) * 1e6:,.0f} µs, less heartbeats."
    )
    idle = run_interruptibly(idle_seconds(arguments.ray))
    print(f"Each worker process takes it {idle * 1e6:,.0f} µs a second.")


if __name__ == "__main__":
    main()
