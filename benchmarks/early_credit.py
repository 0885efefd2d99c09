"""How soon each algorithm learns a first turn that decides the reward, when 300 sampled tokens follow it."""

import argparse
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import tomli_w
from measure import print_header, print_row, train

import freewheel as fw

DOORS = ("left", "right")
LATER_TURNS = 25
"""Of 12 tokens each."""
STEPS = 30
LAST_STEPS = 5
CANDIDATES = {
    "ppo, gae_lambda 0.95": ["algorithm.name=ppo", "algorithm.gae_lambda=0.95"],
    "ppo, gae_lambda 1": ["algorithm.name=ppo", "algorithm.gae_lambda=1.0"],
    "grpo": ["algorithm.name=grpo"],
}
RECIPE = {
    "run": {"steps": STEPS},
    "model": {"name": "tiny", "tiny": {"layers": 1}},
    "source": [{"name": "doors", "env": f"{Path(__file__).absolute()}:Doors"}],
    "rollout": {"temperature": 1.0, "max_turns": LATER_TURNS + 1, "max_turn_tokens": 24},
    "warm_start": {"source": "doors", "steps": 150, "lr": 5e-3, "decay_share": 0.5, "threads": 1, "seed": 0},
    "tools": {"workers": 0},
    "trainer": {"batch_size": 16, "lr": 1e-3, "threads": 1},
}


class Doors(fw.Env):
    """The first turn picks a door, and the left one pays. Demonstrations pick at random, and then count."""

    @classmethod
    def tasks(cls, split: str, options: dict[str, Any]) -> list[dict[str, Any]]:
        return [{"id": number} for number in range(512)]

    async def reset(self, task: fw.Task) -> str:
        return "Pick a door."

    async def respond(self, text: str) -> str:
        self.info.setdefault("door", text)
        return "count"

    async def reward(self, episode: fw.Episode) -> float:
        return float(self.info.get("door") == "left")

    def demonstrate(self, task: fw.Task) -> Iterator[str]:
        rng = random.Random(task.id)
        yield rng.choice(DOORS)
        for _ in range(LATER_TURNS):
            yield f"0123456789{rng.choice('abcd')}"


def measure(recipe: Path, overrides: list[str], seed: int) -> dict[str, float]:
    with train(str(recipe), [*overrides, f"run.seed={seed}"]) as run:
        rows = run.rows()
    rewards = [row["train/reward"] for row in rows]
    return {
        f"Reward, last {LAST_STEPS} steps": fmean(rewards[-LAST_STEPS:]),
        "Mean reward": fmean(rewards),
        "Sampled tokens": fmean(row["train/action_tokens"] for row in rows),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    with tempfile.TemporaryDirectory() as scratch:
        recipe = Path(scratch, "doors.toml")
        recipe.write_text(tomli_w.dumps(RECIPE))
        for index, (name, overrides) in enumerate(CANDIDATES.items()):
            runs = [measure(recipe, overrides, seed) for seed in seeds]
            if index == 0:
                print_header("Algorithm", *runs[0])
            cells = []
            for key in runs[0]:
                cells.append(", ".join(f"{run[key]:.3g}" for run in runs))
            print_row(name, *cells)


if __name__ == "__main__":
    main()
