"""Trains with the real environment, engine and trainer in this process, for experiments with many short runs.

It has no workers to start and no run folder. The caller chooses the tasks, and when to train on them.
"""

import asyncio
import gc
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from itertools import count
from pathlib import Path
from typing import Any

import torch

from freewheel.chat.template import Template
from freewheel.config.recipe import Recipe
from freewheel.controller.step_plan import plan_step
from freewheel.engines.embedded.engine import EmbeddedEngine
from freewheel.engines.protocol import Completion, Request
from freewheel.model.policy import Policy
from freewheel.records import Episode, Message, Task, Trace
from freewheel.rollout.runner import RolloutRunner
from freewheel.rollout.task_source import TaskSources
from freewheel.startup.starting_model import ModelInfo
from freewheel.trainer.trainer import Trainer

CACHE_TOKENS = 2**17

# Or the collector keeps walking through the waiting episodes, and all that torch and transformers have made.
gc.freeze()
gc.set_threshold(100_000)


class LocalSampler:
    """Samples from the trainer's own weights, once every episode is waiting for tokens."""

    def __init__(self, policy: Policy, recipe: Recipe) -> None:
        self.engine = EmbeddedEngine(policy, recipe.engine, CACHE_TOKENS, recipe.run.seed, torch.float32)
        self._request_ids = count()
        self._waiting = 0

    def episode(self, key: int) -> AbstractContextManager[None]:
        return nullcontext()

    async def generate(self, key: int, request: Request) -> Completion:
        done: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()

        def on_done(completion: Completion) -> None:
            self._waiting -= 1
            done.set_result(completion)

        self._waiting += 1
        self.engine.submit(next(self._request_ids), request, on_done)
        return await done

    async def play(self, runner: RolloutRunner, episodes: Sequence[Episode]) -> None:
        playing = [asyncio.create_task(runner.play(episode, self)) for episode in episodes]
        while running := sum(not task.done() for task in playing):
            if self._waiting == running:
                self.engine.step()
            else:
                await asyncio.sleep(0)
        await asyncio.gather(*playing)


class LocalRun:
    """Trains on a recipe's first source, and scores its first evaluation."""

    def __init__(self, recipe: Recipe, runner: RolloutRunner, eval_runner: RolloutRunner) -> None:
        policy = Policy(Path(recipe.model.name), torch.device("cpu"), torch.float32)
        self.tasks = runner.task_source.tasks
        self.eval_tasks = eval_runner.task_source.tasks
        self._recipe = recipe
        self._runner = runner
        self._eval_runner = eval_runner
        self._trainer = Trainer(policy, recipe.trainer, recipe.algorithm, torch.float32)
        self._sampler = LocalSampler(policy, recipe)
        self._ids = count()

    async def sample(self, tasks: Iterable[Task]) -> list[Episode]:
        """A group for each task."""
        return await self._play(self._runner, tasks, self._recipe.rollout.group_size)

    async def evaluate(self, tasks: Sequence[Task] = ()) -> float:
        """On those of `eval_tasks`, or by default on all."""
        episodes = await self._play(self._eval_runner, tasks or self.eval_tasks, 1)
        return mean_reward(episodes)

    @torch.no_grad()
    def probabilities(self, traces: Sequence[Trace]) -> list[float]:
        """For each trace, the chance that the policy would sample exactly its actions."""
        ids = [(index, 0) for index in range(len(traces))]
        pack = self._trainer.pack(ids, [[trace] for trace in traces])
        logprobs = pack.by_sequence(self._trainer.predict(pack, self._recipe.rollout.temperature).logprobs_A)
        return [float(logprobs[id].sum().exp()) for id in ids]

    def step(self, batch: Sequence[Episode]) -> dict[str, float]:
        engine = self._sampler.engine
        engine.version += 1
        engine.drop_cache()
        record = plan_step(self._recipe, engine.version, batch, threads=1, lr_factor=1.0)
        return self._trainer.step(record, [episode.traces for episode in batch]).metrics

    async def _play(self, runner: RolloutRunner, tasks: Iterable[Task], group_size: int) -> list[Episode]:
        episodes = []
        for task in tasks:
            ids = [next(self._ids) for _ in range(group_size)]
            episodes += [Episode(task, id, self._recipe.source[0].name, ids[0]) for id in ids]
        await self._sampler.play(runner, episodes)
        for episode in episodes:
            if episode.error:
                raise SystemExit(f"An episode failed: {episode.error}")
        return episodes


def cache_renders(template: Template) -> None:
    """With a tiny model Jinja takes a third of the time, and short tasks repeat their messages."""
    render = template.render
    texts: dict[str, str] = {}

    def cached_render(
        messages: Sequence[Message], schemas: Sequence[Any] = (), *, prompt: bool = True
    ) -> str:
        key = repr((messages, schemas, prompt))
        if key not in texts:
            texts[key] = render(messages, schemas, prompt=prompt)
        return texts[key]

    template.render = cached_render


@asynccontextmanager
async def local_run(recipe: Recipe) -> AsyncIterator[LocalRun]:
    torch.set_num_threads(1)
    model = ModelInfo.read(Path(recipe.model.name), recipe)
    cache_renders(model.renderer.template)
    loader = TaskSources()
    source = await loader.load(recipe.source[0])
    evaluation = await loader.load(recipe.eval[0])
    async with AsyncExitStack() as cleanup:
        await loader.start(cleanup, trial=False)
        (runner,) = model.training_runners(recipe, [source]).values()
        yield LocalRun(recipe, runner, model.runner(evaluation, recipe.eval[0]))


def mean_reward(episodes: Sequence[Episode]) -> float:
    return sum(episode.reward for episode in episodes) / len(episodes)
