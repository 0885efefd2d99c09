"""How many episodes of 30 turns each advantage by turn needs, against GRPO. All get the same rewards."""

import argparse
import random
import shutil
from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import tomli_w
from measure import train
from one_process import local_run, mean_reward
from to_target import Comparison, Curve

import freewheel as fw
from freewheel.config.loading import load_recipe

DOORS = {str(kind): ascii_uppercase[2 * kind : 2 * kind + 2] for kind in range(10)}
"""The two doors of each kind of room. The first is the right one."""
ROOMS = 3 * len(DOORS)
ROOMS_PER_GATE = 3
TARGET = 0.9
LIMIT = 320
PILOT_SEEDS = (0, 1)
WARM_START = {
    "source": "gates",
    "episodes": 128,
    "steps": 150,
    "batch_size": 4,
    "lr": 5e-3,
    "decay_share": 0.5,
}
RECIPE = {
    "run": {"steps": 1000},
    "model": {"name": "tiny", "tiny": {"layers": 1}},
    "source": [{"name": "gates", "env": f"{Path(__file__).absolute()}:Gates"}],
    "eval": [{"name": "val"}],
    "rollout": {"temperature": 1.0, "max_turns": ROOMS, "max_turn_tokens": 4, "group_size": 8},
    "warm_start": WARM_START,
    "tools": {"workers": 0},
    "trainer": {"batch_size": 8, "threads": 1},
    "check": {"enabled": False},
}
RATES = (4e-3, 2.8e-3, 5.7e-3, 2e-3, 8e-3)
SHORT_HORIZON = f"algorithm.gamma={1 - 1 / ROOMS_PER_GATE:.2f}"
METHODS = {
    "grpo": "algorithm.name=grpo",
    "gigpo-preset": "algorithm.name=gigpo",
    "gigpo": f"algorithm.name=gigpo {SHORT_HORIZON}",
    "rebn-preset": "algorithm.name=rebn",
    "rebn-0.95": "algorithm.name=rebn algorithm.gamma=0.95",
    "rebn": f"algorithm.name=rebn {SHORT_HORIZON}",
    "turn-group": f"algorithm.advantage=turn-group {SHORT_HORIZON}",
    "turn-gae": f"algorithm.advantage=turn-gae {SHORT_HORIZON}",
}
LARGER_GRPO = "algorithm.name=grpo trainer.batch_size=16"


class Gates(fw.Env):
    """Each turn shows a kind of room, and the policy picks a door. A task is an order of the rooms.

    After every third room is a gate, which pays if all three doors were right. Nothing shows whether it did.
    """

    @classmethod
    def tasks(cls, split: str, options: dict[str, Any]) -> list[dict[str, Any]]:
        rng = random.Random(split)
        size = 1024 if split == "train" else 8
        return [{"rooms": "".join(rng.sample(3 * list(DOORS), ROOMS))} for _ in range(size)]

    async def reset(self, task: fw.Task) -> str:
        self._rooms: str = task["rooms"]
        self._were_right: list[bool] = []
        return self._rooms[0]

    async def respond(self, text: str) -> str | None:
        room = self._rooms[len(self._were_right)]
        self._were_right.append(text == DOORS[room][0])
        passed = len(self._were_right)
        if passed % ROOMS_PER_GATE == 0 and all(self._were_right[-ROOMS_PER_GATE:]):
            self.add_reward(ROOMS_PER_GATE / ROOMS)
        return self._rooms[passed] if passed < ROOMS else None

    async def reward(self, episode: fw.Episode) -> float:
        return 0.0

    def demonstrate(self, task: fw.Task) -> Iterator[str]:
        """It knows which doors a room has, and picks one at random."""
        rng = random.Random(task.id)
        for room in task["rooms"]:
            yield rng.choice(DOORS[room])


def prepare(folder: Path) -> None:
    """Writes the recipe, and the model that every run starts from."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "gates.toml").write_text(tomli_w.dumps(RECIPE))
    if not (folder / "start").exists():
        with train(str(folder / "gates.toml"), ["run.steps=1", "eval=[]", "warm_start.threads=1"]) as first:
            shutil.copytree(first.folder / "checkpoints" / "step_0", folder / "start")


async def learn(folder: Path, overrides: list[str]) -> Curve:
    """No task is played twice, so a batch's reward is a held-out score of the weights that sampled it."""
    start = ["warm_start=false", f"model.name={folder / 'start'}"]
    recipe = load_recipe(str(folder / "gates.toml"), [*start, *overrides])
    async with local_run(recipe) as run:
        tasks = iter(random.Random(recipe.run.seed).sample(run.tasks, len(run.tasks)))
        for episodes in count(0, recipe.trainer.batch_size):
            batch = await run.sample(islice(tasks, recipe.groups_per_batch))
            yield episodes, mean_reward(batch)
            run.step(batch)


def candidates(method: str) -> list[str]:
    """GRPO has no `gamma` to choose, so it gets a second batch size instead."""
    variants = [METHODS[method], LARGER_GRPO] if method == "grpo" else [METHODS[method]]
    return [f"{variant} trainer.lr={rate}" for variant in variants for rate in RATES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("runs/turn-credit"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="*", type=int, default=[2, 3, 4, 5, 6])
    arguments = parser.parse_args()
    folder = arguments.results.absolute()
    prepare(folder)
    methods = {name: candidates(name) for name in arguments.methods}
    Comparison(folder, partial(learn, folder), TARGET, LIMIT, PILOT_SEEDS).report(methods, arguments.seeds)


if __name__ == "__main__":
    main()
