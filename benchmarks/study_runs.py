"""Makes one of the study's runs in this process, or reads it from the folder of results."""

import asyncio
import json
import random
import zlib
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

from measure import starting_model
from one_process import LocalRun, local_run, mean_reward

from freewheel.chat.transcript import transcribe
from freewheel.config.loading import load_recipe
from freewheel.config.recipe import Recipe
from freewheel.envs.builtin.vault.world import SIDES, World
from freewheel.records import Episode, Task, Trace
from freewheel.rollout.demonstrations import demonstrate_all
from freewheel.rollout.task_source import TaskSources
from freewheel.startup.starting_model import ModelInfo

Result = dict[str, list[float]]
"""`score` against `episodes` is the learning curve. The trainer's metrics have a value for each step."""

EVALUATIONS = 10


@dataclass(frozen=True)
class Setting:
    """A task, with what all of its runs have in common."""

    name: str
    recipe: str
    overrides: tuple[str, ...]
    depth: int
    """That of the validation tasks."""
    unseen_depth: int | None
    validation_tasks: int
    keeps: Callable[[Task], bool]
    seeds: int


def tempts_a_habit(task: Task) -> bool:
    """The vault's other tasks are solved from the start, and give no gradient."""
    world = World(task["seed"], task["depth"], task["distractors"], task["recovery_cost"], task["verbosity"])
    switch_room = world.move("east")
    terminal_room = world.move("east")
    branches = [[side for side in SIDES if side in room["exits"]] for room in (switch_room, terminal_room)]
    return branches[0] == ["north"] or branches[1] == ["south"]


SIGNS = Setting(
    "signs",
    str(Path(__file__).with_name("signs.toml")),
    (),
    depth=4,
    unseen_depth=12,
    validation_tasks=64,
    keeps=lambda task: True,
    seeds=4,
)
VAULT = Setting(
    "vault",
    "vault-grpo",
    (
        *("source.vault.options.depths=[3]", "source.vault.options.train_tasks=1024"),
        *("rollout.temperature=0.7", "rollout.max_turns=12", "run.steps=80"),
        *("trainer.batch_size=16", "trainer.lr=1.4e-4", "trainer.warmup_steps=8"),
    ),
    depth=3,
    unseen_depth=None,
    validation_tasks=16,
    keeps=tempts_a_habit,
    seeds=3,
)


async def solutions(setting: Setting, start: Path, depth: int) -> list[Trace]:
    """The shortest rewarded episode of each validation task."""
    options = (f"source.{setting.name}.options.depths=[{depth}]", f"source.{setting.name}.options.habits=0")
    recipe = load_recipe(setting.recipe, [*setting.overrides, *options, f"source.{setting.name}.split=val"])
    renderer = ModelInfo.read(start, recipe).renderer
    loader = TaskSources()
    source = await loader.load(recipe.source[0])
    async with AsyncExitStack() as cleanup:
        await loader.start(cleanup, trial=False)
        conversations = await demonstrate_all(source, None)
    traces = []
    for task, conversation in zip(source.tasks, conversations, strict=True):
        if setting.keeps(task):
            traces += transcribe(renderer, conversation.messages, (), recipe.rollout.max_episode_tokens)
    return traces[: setting.validation_tasks]


@cache
def validation_sets(setting: Setting, start: Path) -> tuple[list[Trace], list[Trace]]:
    """The solutions of the validation tasks, and of those of the unseen depth."""
    seen = asyncio.run(solutions(setting, start, setting.depth))
    return seen, asyncio.run(solutions(setting, start, setting.unseen_depth)) if setting.unseen_depth else []


async def sample_batch(
    run: LocalRun, recipe: Recipe, tasks: Iterator[Task], limit: int
) -> tuple[list[Episode], int]:
    """A batch, and how many episodes were sampled for it. That counts filtered groups, up to `limit`."""
    size = recipe.rollout.group_size
    batch: list[Episode] = []
    sampled = 0
    while missing := min(recipe.trainer.batch_size - len(batch), limit - sampled):
        episodes = await run.sample(islice(tasks, missing // size))
        sampled += len(episodes)
        for first in range(0, len(episodes), size):
            group = episodes[first : first + size]
            if not recipe.algorithm.filter_groups or len({episode.reward for episode in group}) > 1:
                batch += group
    return batch, sampled


async def steps(run: LocalRun, recipe: Recipe, tasks: Iterator[Task], result: Result) -> AsyncIterator[int]:
    """Trains, and yields the number of episodes used so far: first 0, and then after each step.

    As with `schedule.force_staleness`, staleness grows by one a step until it is `schedule.max_staleness`.
    """
    budget = recipe.run.steps * recipe.trainer.batch_size
    waiting: deque[tuple[list[Episode], int]] = deque()
    sampled = 0
    used = 0
    yield used
    while used < budget:
        while sampled < budget and len(waiting) <= recipe.schedule.max_staleness:
            batch, cost = await sample_batch(run, recipe, tasks, budget - sampled)
            waiting.append((batch, cost))
            sampled += cost
        batch, cost = waiting.popleft()
        used += cost
        if batch:
            result["batch_reward"].append(mean_reward(batch))
            for name, value in run.step(batch).items():
                result[name].append(value)
        yield used


async def train(setting: Setting, recipe: Recipe, seen: list[Trace], unseen: list[Trace]) -> Result:
    """A version's score is its probability of playing the solutions, which has no sampling noise."""
    budget = recipe.run.steps * recipe.trainer.batch_size
    result: Result = defaultdict(list)
    async with local_run(recipe) as run:
        shuffled = random.Random(recipe.run.seed).sample(run.tasks, len(run.tasks))
        async for used in steps(run, recipe, cycle(filter(setting.keeps, shuffled)), result):
            if used * EVALUATIONS >= len(result["episodes"]) * budget or used == budget:
                result["episodes"].append(used)
                result["score"].append(fmean(run.probabilities(seen)))
            if unseen and used in (0, budget):
                result["unseen_score"].append(fmean(run.probabilities(unseen)))
    return result


def fingerprint(recipe: Recipe) -> str:
    """Of the resolved settings, so that equal runs are made once, and no result outlasts a change to them."""
    algorithm = recipe.algorithm
    used_keys = {"name", *algorithm.objective_spec.keys, *algorithm.advantage_spec.keys}
    settings = [
        algorithm.model_dump(exclude_defaults=True) | algorithm.model_dump(include=used_keys),
        recipe.trainer.model_dump(exclude_defaults=True),
        recipe.rollout.model_dump(exclude_defaults=True),
        recipe.source[0].options,
        recipe.run.steps,
        recipe.schedule.max_staleness,
    ]
    return f"{zlib.crc32(json.dumps(settings, sort_keys=True).encode()):08x}"


def result_of(folder: Path, setting: Setting, overrides: Sequence[str], seed: int) -> Result:
    start = starting_model(setting.recipe, folder / setting.name)
    common = (f"model.name={start}", "warm_start=false", "health.audit_share=0", f"run.seed={seed}")
    recipe = load_recipe(setting.recipe, [*setting.overrides, *overrides, *common])
    file = folder / setting.name / f"{recipe.algorithm.name}_{fingerprint(recipe)}_{seed}.json"
    if not file.exists():
        result = asyncio.run(train(setting, recipe, *validation_sets(setting, start)))
        partial = file.with_suffix(".partial")
        partial.write_text(json.dumps(result))
        partial.rename(file)
        print(f"Done: {setting.name} {' '.join(overrides)}, seed {seed}", flush=True)
    return json.loads(file.read_text())
