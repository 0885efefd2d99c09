"""A controller's rollout side with real rollout workers, and scripted engines in real processes. No torch."""

import asyncio
import time
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path

from freewheel.chat.formats.hermes import format_call
from freewheel.chat.renderer import Renderer
from freewheel.config.loading import recipe_from_table
from freewheel.controller.group_tasks import GroupTasks
from freewheel.controller.resuming import read_cursor
from freewheel.controller.rollout_loop import RolloutLoop
from freewheel.engines.held_prompts import HeldPrompts
from freewheel.engines.peer_requests import PeerRequests
from freewheel.engines.protocol import Completion
from freewheel.engines.remote import WorkerEngine
from freewheel.engines.router import Router
from freewheel.model.tiny_tokenizer import save_tiny_tokenizer
from freewheel.monitoring.failures import FailureMonitor
from freewheel.playing.pool import RolloutWorkers
from freewheel.playing.turn_logs import TurnLogs
from freewheel.rollout.task_source import TaskSources
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.service import Service, ServiceSpec
from freewheel.schedule.scheduler import RunShape, Scheduler
from freewheel.startup.recipe_models import second_models_of
from freewheel.startup.starting_model import ModelInfo
from freewheel.store.episodes import EpisodeReader
from freewheel.store.files import read_lines
from freewheel.store.folder import RunFolder
from freewheel.store.run_store import RunStore
from freewheel.workers.restarts import RestartPolicy

GROUP_SIZE = 2
HELD = "held " * 4
"""A turn of which an engine gives half and then waits, while its weights are those of version 0."""


def call(name, **arguments):
    return format_call(name, arguments)


class ScriptedService(Service):
    """The script is that of the first key which the prompt contains, and has the text of each turn."""

    def __init__(self, model, scripts):
        self._renderer = Renderer.from_folder(model, {}, "tiny")
        self._scripts = scripts
        self._held_prompts = HeldPrompts()
        self._version = 0
        self._waiting = {}

    def for_peer(self):
        return PeerRequests(self)

    async def generate(self, request_id, request, continuation=None):
        vocabulary = self._renderer.vocabulary
        prompt = vocabulary.decode(list(self._held_prompts.restore(request, continuation).prompt))
        script = next(script for key, script in self._scripts.items() if key in prompt)
        _, *turns = prompt.split("<|im_start|>assistant\n")
        text = script[len(turns) - 1]
        tokens = [*vocabulary.encode(text.removeprefix(turns[-1])), self._renderer.end_of_turn]
        version = self._version
        finish = "stop"
        if text == HELD and version == 0:
            self._waiting[request_id] = asyncio.Event()
            await self._waiting[request_id].wait()
            tokens = tokens[: len(tokens) // 2]
            finish = "abort"
        return Completion(tokens, [-0.5] * len(tokens), [version] * len(tokens), finish)

    async def cancel(self, request_id):
        if request_id in self._waiting:
            self._waiting.pop(request_id).set()

    async def forget(self, conversations):
        for conversation in conversations:
            self._held_prompts.forget(conversation)

    async def load(self, snapshot):
        for request_id in list(self._waiting):
            await self.cancel(request_id)
        self._version = snapshot.version

    async def held(self):
        """How many requests wait, and how many conversations it keeps."""
        return len(self._waiting), len(self._held_prompts)


class Rollouts:
    """One attempt at a run of one step, on two groups."""

    def __init__(self, folder, recipe, runtime):
        self.folder = RunFolder(folder)
        self.recipe = recipe
        self.runtime = runtime
        self.router = Router([])
        self.workers = None

    async def add_engine(self, scripts):
        spec = ServiceSpec(f"{__name__}:ScriptedService", (self.folder.path, scripts), {})
        engine = await self.runtime.start("engine", spec)
        self.router.add(WorkerEngine(engine))
        return engine

    @property
    def pids(self):
        """Those of the live rollout workers."""
        return [
            worker.pid for worker in self.runtime.workers if "rollout" in worker.name and not worker.is_dead
        ]

    def rows(self):
        return list(EpisodeReader(self.folder.episodes).rows())

    def events(self, kind):
        return [row["message"] for row in read_lines(self.folder.events) if row["kind"] == kind]

    async def run(self, scenario):
        """Returns what `scenario()` does. The loop and the workers have ended by then."""
        work = asyncio.ensure_future(self._publish_and(scenario))
        beside = [self.loop.run(), *([self.workers.run()] if self.workers else [])]
        try:
            await run_concurrently(work, beside=beside)
        finally:
            if self.workers:
                await self.workers.stop()
        return work.result()

    async def _publish_and(self, scenario):
        if self.workers:
            await self.workers.wait_until_ready()
        self.loop.publish(0)
        return await scenario()


def pool_recipe(folder, source, workers=2, **sections):
    table = {
        "run": {"dir": str(folder), "steps": 1},
        "model": {"name": "tiny"},
        "algorithm": {"name": "grpo"},
        "trainer": {"batch_size": 2 * GROUP_SIZE},
        "rollout": {"workers": workers, "group_size": GROUP_SIZE},
        "tools": {"workers": 0},
        "source": [{"name": "toy"} | source],
    }
    for name, section in sections.items():
        table[name] = table.get(name, {}) | section
    return recipe_from_table(table, {}, "run")


@asynccontextmanager
async def open_rollouts(runtime, recipe, scripts=None):
    """With `scripts`, it has one engine."""
    folder = Path(recipe.run.dir)
    if not folder.exists():
        folder.mkdir()
        save_tiny_tokenizer(folder)
        (folder / "config.json").write_text('{"max_position_embeddings": 100000}')
    rollouts = Rollouts(folder, recipe, runtime)
    async with AsyncExitStack() as cleanup:
        cleanup.push_async_callback(lambda: asyncio.gather(*map(runtime.stop, list(runtime.workers))))
        task_sources = TaskSources(second_models_of(recipe))
        sources = [await task_sources.load(settings) for settings in recipe.source]
        await task_sources.start(cleanup, trial=False)
        runners = ModelInfo.read(folder, recipe).training_runners(recipe, sources)
        store = cleanup.enter_context(closing(RunStore(rollouts.folder)))
        store.turn_logs.take_over(rollouts.folder.worker_turns)
        rollouts.store = store
        rollouts.runners = runners
        rollouts.models = task_sources.models
        if recipe.rollout.workers:
            restarts = RestartPolicy(recipe.health.max_restarts, store.journal)
            rollouts.workers = RolloutWorkers(
                recipe, folder, runners, task_sources.models, runtime, store, rollouts.router, restarts
            )
        if scripts:
            rollouts.engine = await rollouts.add_engine(scripts)
        with_group_reward = frozenset(["toy"] if "group_reward" in vars(sources[0].host.env) else [])
        shape = RunShape(1, 2, GROUP_SIZE, False, with_group_reward)
        cursor = read_cursor(store.database)
        rollouts.loop = RolloutLoop(
            Scheduler(recipe.schedule, shape, {"toy": 1}, time.monotonic, 0, cursor),
            runners,
            GroupTasks(runners, store.database, 0),
            rollouts.router,
            store.database,
            store.journal,
            FailureMonitor(store.journal, 1, 0),
            turn_logs=TurnLogs(store.turn_logs, store.journal),
            workers=rollouts.workers,
        )
        yield rollouts
