"""The controller's own CPU time for a turn, with rollout workers and without.

Everything in the controller is real: the scheduler, the router, the store, each step's plan, probe, metrics
and alarms, and the calls to engines and ranks. The engines answer at once, and the ranks only take in their
share. One process stands for all the engines, and one for all the ranks. The environment runs where its
episode does. Episodes differ in length and tools take a random time, or all would end at once and share a
transaction.

With --large, the share of its core that a controller needs to feed 1,024 devices.
"""

import argparse
import asyncio
import copy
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
from unittest import mock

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
from freewheel.engines.protocol import Completion, Request
from freewheel.engines.remote import WorkerEngine
from freewheel.engines.router import Router
from freewheel.model.tiny_tokenizer import save_tiny_tokenizer
from freewheel.monitoring.failures import FailureMonitor
from freewheel.monitoring.health_reporter import HealthReporter
from freewheel.monitoring.mismatch_probe import MismatchProbe
from freewheel.monitoring.step_reporter import StepClock, StepReporter
from freewheel.monitoring.usage import UsageCounter
from freewheel.playing.api import Assignment, Played, RolloutSpec
from freewheel.playing.placement import open_rollout_runtime
from freewheel.playing.pool import RolloutWorkers
from freewheel.playing.turn_logs import TurnLogs
from freewheel.playing.worker.service import RolloutService
from freewheel.records import Snapshot, StepRecord, StepResult, Trace, WeightChecksums
from freewheel.rollout.task_source import TaskSources
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.interrupts import run_interruptibly
from freewheel.runtime.local import on_this_machine
from freewheel.runtime.protocol import OpenRuntime, ResourceBundle, Setup
from freewheel.runtime.ray.actor_client import RENEWAL_SECONDS
from freewheel.runtime.ray.cluster import join_cluster
from freewheel.runtime.ray.runtime import RayRuntime
from freewheel.runtime.service import Service, ServiceSpec
from freewheel.runtime.spans import SpanRecorder
from freewheel.schedule.scheduler import RunShape, Scheduler
from freewheel.startup.starting_model import ModelInfo
from freewheel.store import database
from freewheel.store.folder import RunFolder
from freewheel.store.run_store import RunStore
from freewheel.trainer.shares import episodes_of_rank
from freewheel.workers.restarts import RestartPolicy
from freewheel.workers.services.fetching import fetch_share
from freewheel.workers.trainer_group import TrainerGroup
from freewheel.workers.watcher import HEARTBEATS_A_SECOND, WorkerWatcher

HERE = Path(__file__).absolute()
GROUP_SIZE = 8
MEAN_TURNS = 10
IDLE_SECONDS = 3.0
CHECKSUMS = {f"model.layers.{number}.self_attn.q_proj.weight": 2**62 + number for number in range(400)}

# The cluster of --large. Its trainer sets the pace, and its engines are taken to keep up.
LARGE_BATCH = 2048
LARGE_RANKS = 256
LARGE_ENGINES = 192  # of 4 devices each
LARGE_ROLLOUT_WORKERS = 16
LARGE_WAIT = 1.0  # the longest that a turn takes
LARGE_PROCESSES = LARGE_RANKS + LARGE_ENGINES
LARGE_ACTORS = LARGE_PROCESSES + LARGE_ROLLOUT_WORKERS
EPISODE_TOKENS = 5000
TOKENS_A_SECOND = 8000  # on each rank: 6 x 8e9 FLOPs a token, at about 400 TFLOP/s
MESSAGES_A_STEP = 4 * LARGE_RANKS + 2 * LARGE_ENGINES
"""A rank is told to step, to give checksums and to send its weights, and answers the last. An engine is told
to load them, and answers. On Ray, each message is one call to an actor, and so is renewing its lease."""
STEP_SECONDS = LARGE_BATCH * EPISODE_TOKENS / (LARGE_RANKS * TOKENS_A_SECOND)
SAMPLED_PROCESSES = 32
ORIGINALS = 4

CALL = format_call("count", {"step": 1})
LETTERS = "abcdefghijklmnopqrstuvwxyz "


class Counting(fw.Env):
    """Every result is different, so that nothing can be remembered from an earlier turn."""

    safe_to_replay = True  # so its turns are logged

    @classmethod
    def tasks(cls, split: str, options: dict[str, Any]) -> list[dict[str, Any]]:
        return [{"question": f"Count up from {number}."} for number in range(1000)]

    async def reset(self, task: fw.Task) -> str:
        self.turns_left = random.randint(2, 2 * MEAN_TURNS - 2)
        return str(task["question"])

    @fw.tool
    async def count(self, step: int) -> str:
        """Add to the counter."""
        await asyncio.sleep(random.uniform(0, self.options["longest_wait"]))
        self.turns_left -= 1
        if not self.turns_left:
            self.finish()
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

    async def score(self, request_id: int, tokens: Sequence[int], count: int, *_: object) -> list[float]:
        return [-0.1] * count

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


class RepeatingWorker(RolloutService):
    """One machine can't play at a cluster's pace. So this plays a few episodes, and then reports copies.

    A copy asks for its engine and takes its time as the original did, so the controller sees no difference.
    """

    def __init__(self, spec: RolloutSpec, writer: int, notify: Any) -> None:
        super().__init__(spec, writer, notify)
        self._originals: list[asyncio.Task[Played]] = []

    async def play(self, assignment: Assignment) -> Played:
        if len(self._originals) < ORIGINALS:
            self._originals.append(asyncio.create_task(super().play(assignment)))
            return await self._originals[-1]
        started = time.monotonic()
        original = await random.choice(self._originals)
        turns = len(original.fields["turn_rewards"])
        seconds = sum(random.uniform(0, LARGE_WAIT) for _ in range(turns))
        with self._engines.episode(assignment.group):
            sampled = await self._engines.generate(assignment.group, Request([1], 1000, 1.0, frozenset()))
            while True:
                await self._engines.ready_engine(assignment.group)  # it asks again after each sync
                left = started + seconds - time.monotonic()
                if left <= 0:
                    break
                await asyncio.sleep(min(left, LARGE_WAIT))
        reward = float(assignment.id % 2)
        trace = copy.copy(original.fields["traces"][0])
        trace.first_version = sampled.versions[0]
        trace.last_version = sampled.versions[0]
        own = {"id": assignment.id, "group": assignment.group, "reward": reward, "traces": [trace]}
        own["turn_rewards"] = [0.0] * (turns - 1) + [reward]
        return original._replace(fields=original.fields | own, totals=self._take_totals())


class Bystander(Service):
    """A rank or an engine between two steps, when it sends only heartbeats and the spans in them."""

    async def monitor(self, spans: SpanRecorder) -> None:
        while True:
            await asyncio.sleep(1)
            now = time.monotonic()
            spans.add("generating", now - 1, now)

    async def take(self, message: bytes) -> None:
        pass


@dataclass(frozen=True)
class Workload:
    workers: int
    padding: int
    """The tokens that each turn samples beside its call, and that each result has."""
    ray_address: str
    batch: int = 128
    steps: int = 4
    engines: int = 1
    ranks: int = 1
    longest_wait: float = 0.128
    step_seconds: float = 0.0
    repeats_episodes: bool = False


class Cost(NamedTuple):
    """CPU seconds for each turn, and the bytes that the controller gets from rollout workers for one."""

    controller: float
    heartbeats: float
    """The part of `controller` that it would have spent in that time with no episode running."""
    rollout_workers: float
    received: float
    seconds: float
    """Of the clock."""
    episode_tokens: float


def recipe_of(workload: Workload, scratch: Path) -> Recipe:
    options = {"padding": workload.padding, "longest_wait": workload.longest_wait}
    source = {"name": "vault", "env": f"{HERE}:Counting", "options": options}
    overrides = {
        "source": [source | {"max_turns": 2 * MEAN_TURNS, "max_episode_tokens": 10**6}],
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


async def runtime_at(ray_address: str, rollout_workers: int, cleanup: AsyncExitStack) -> OpenRuntime:
    if not ray_address:
        return on_this_machine
    joining = join_cluster(ClusterSettings(address=ray_address), ports_are_open=rollout_workers > 0)
    cluster = await cleanup.enter_async_context(joining)
    return partial(RayRuntime.open, cluster, {"PYTHONPATH": os.environ["PYTHONPATH"]})


async def open_repeating_runtime(open_runtime: OpenRuntime, cleanup: AsyncExitStack) -> Any:
    """Every worker that it is asked for is a `RepeatingWorker`."""
    opening = open_runtime(Setup([HERE.stem]), [ResourceBundle("rollout workers")])
    runtime: Any = await cleanup.enter_async_context(opening)
    start = runtime.start
    path = f"{HERE.stem}:RepeatingWorker"
    runtime.start = lambda name, service, **_: start(name, ServiceSpec(path, service.args, service.kwargs))
    return runtime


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
        open_runtime = await runtime_at(workload.ray_address, workload.workers, cleanup)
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
        if workload.repeats_episodes:
            runtime = await open_repeating_runtime(open_runtime, cleanup)
        else:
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
        if workers:
            workers.on_spans = journal.spans
        usage = UsageCounter({"vault": ["count"]}, {"vault": []}, store.folder.usage, journal)
        metrics = task_sources.models.metrics
        reporter = StepReporter(recipe, store, router, usage, metrics, lambda _: nullcontext({}), 10**6)
        journal.on_metrics.append(HealthReporter(recipe, store).observe)
        checksums = WeightChecksums(CHECKSUMS, dict(CHECKSUMS), dict(CHECKSUMS))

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
                probe = MismatchProbe(record, batch.episodes, runners, router, rank, scratch)
                result = await trainer.step_on(record, batch.episodes, scratch)
                await probe.metrics(result)
                await asyncio.sleep(workload.step_seconds)
                await router.load(Snapshot(step, "", step, checksums=checksums))
                rollouts.publish(step)
                now = time.monotonic()
                reporter.commit(record, batch, result, StepClock(now, now, now))
                reporter.check_batch(step, batch)
                turns += sum(episode.turns for episode in batch.episodes)
                tokens += sum(len(episode.traces[0]) for episode in batch.episodes)
            seconds = time.process_time() - started
            episodes = workload.steps * workload.batch
            assert rollouts.started == episodes, "some episodes failed, and their turns weren't counted"
            workers_seconds = cpu_seconds(pids) - workers_started
            elapsed = time.monotonic() - began
            totals = (seconds, idle_share * elapsed, workers_seconds, sum(sizes), elapsed)
            return Cost._make([*(total / turns for total in totals), tokens / episodes])

        training = asyncio.ensure_future(train())
        await run_concurrently(training, beside=[rollouts.run(), *([workers.run()] if workers else [])])
    return training.result()


async def process_costs(address: str, scratch: Path) -> tuple[float, float]:
    """The CPU seconds for a message to or from a process of its own, and for a second of watching one."""
    async with AsyncExitStack() as cleanup:
        open_runtime = await runtime_at(address, LARGE_ROLLOUT_WORKERS, cleanup)
        runtime = await cleanup.enter_async_context(open_runtime(Setup([HERE.stem]), [ResourceBundle("all")]))
        journal = cleanup.enter_context(closing(RunStore(RunFolder(scratch)))).journal
        watcher = WorkerWatcher(stall_seconds=900)
        watcher.subscribe(journal.spans, lambda _: asyncio.sleep(0))
        with_none = await cpu_share()
        workers: list[Any] = []
        for _ in range(SAMPLED_PROCESSES):
            workers.append(await runtime.start("bystander", ServiceSpec(f"{HERE.stem}:Bystander", (), {})))
            watcher.watch(workers[-1], heartbeat_timeout=60, workers=LARGE_PROCESSES)
            await workers[-1].ping()
        await asyncio.sleep(1)  # for the first heartbeats, which come early
        watching = await cpu_share(2 * LARGE_PROCESSES / HEARTBEATS_A_SECOND) - with_none
        rounds = MESSAGES_A_STEP // (2 * SAMPLED_PROCESSES)
        started = time.process_time()
        for _ in range(rounds):
            await asyncio.gather(*(worker.call(Bystander.take, bytes(1000)) for worker in workers))
        calling = time.process_time() - started
    return calling / (2 * rounds * SAMPLED_PROCESSES), watching / SAMPLED_PROCESSES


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


def budget(address: str, repeats: int) -> None:
    """One process can't show what it costs to reach hundreds, so that is measured apart and added."""
    workload = Workload(
        LARGE_ROLLOUT_WORKERS,
        200,
        address,
        batch=LARGE_BATCH,
        steps=4,
        engines=LARGE_ENGINES,
        ranks=LARGE_RANKS,
        longest_wait=LARGE_WAIT,
        step_seconds=STEP_SECONDS,
        repeats_episodes=True,
    )
    with mock.patch.object(database, "is_local", return_value=False):  # as on a cluster's shared storage
        (cost,) = median_costs([workload], repeats)
    with tempfile.TemporaryDirectory() as scratch:
        message, watching = run_interruptibly(process_costs(address, Path(scratch)))
    parts = {
        "A turn": (cost.controller - cost.heartbeats, LARGE_BATCH * MEAN_TURNS / STEP_SECONDS),
        "A message to or from a rank or an engine": (message, MESSAGES_A_STEP / STEP_SECONDS),
        "Watching a rank or an engine for a second": (watching, LARGE_PROCESSES),
        "Watching all rollout workers for a second": (cost.heartbeats / cost.seconds, 1),
    }
    if address:
        parts["Renewing a lease, priced as a message"] = (message, LARGE_ACTORS / RENEWAL_SECONDS)
    print(f"It took {1 / cost.seconds:,.0f} turns a second, with the wait for the first batch.")
    print("| Work | CPU time | Times a second | Share of a core |")
    print("| --- " * 4 + "|")
    for name, (seconds, rate) in parts.items():
        print(f"| {name} | {seconds * 1e6:,.0f} µs | {rate:,.0f} | {seconds * rate:.1%} |")
    print(f"| All | | | {sum(seconds * rate for seconds, rate in parts.values()):.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--padding", type=int, nargs="+", default=[0, 200, 800])
    parser.add_argument("--large", action="store_true", help="192 engines, 256 ranks and batches of 2,048")
    parser.add_argument("--ray", default="", metavar="ADDRESS", help="of a cluster of this machine's nodes")
    arguments = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HERE.parent)]))
    if arguments.large:
        budget(arguments.ray, arguments.repeats)
    else:
        compare(arguments.padding, arguments.ray, arguments.repeats)


if __name__ == "__main__":
    main()
