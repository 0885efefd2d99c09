"""Trains the vault recipes for several seeds, with true and with shuffled rewards, and prints a table.

Each seed builds its own warm start in an empty cache, so its first run's time includes that.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def train(recipe: str, seed: int, shuffled: bool, scratch: Path) -> tuple[float, float, float]:
    """The greedy reward at the first and at the last step, and the command's wall time."""
    folder = scratch / f"{recipe}-{seed}{'-shuffled' * shuffled}"
    overrides = [
        f"run.dir={folder}",
        f"run.seed={seed}",
        f"algorithm.shuffle_rewards={str(shuffled).lower()}",
    ]
    started = time.monotonic()
    subprocess.run(
        [sys.executable, "-m", "freewheel", "train", recipe, *overrides],
        env=os.environ | {"FREEWHEEL_CACHE": str(scratch / "cache")},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    rewards = [row["eval/val/reward"] for row in rows if "eval/val/reward" in row]
    return rewards[0], rewards[-1], time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="keep the runs in this folder")
    arguments = parser.parse_args()
    print("| Recipe | Seed | Step 0 | Last step | Last step, shuffled | Seconds |\n" + "| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (arguments.keep or Path(temporary)).absolute()
        for seed in arguments.seeds:
            for recipe in ("vault-ppo", "vault-grpo"):
                first, last, seconds = train(recipe, seed, False, scratch)
                control = train(recipe, seed, True, scratch)[1]
                print(
                    f"| {recipe} | {seed} | {first:.3f} | {last:.3f} | {control:.3f} | {seconds:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
