"""Trains the vault recipes for several seeds, with true and with shuffled rewards.

The cache starts empty, so the time of each seed's first run includes its warm start.
"""

import argparse
import os
import tempfile

from measure import print_header, print_row, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    seeds = parser.parse_args().seeds
    print_header("Recipe", "Seed", "Step 0", "Last step", "Last step, shuffled", "Seconds")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FREEWHEEL_CACHE"] = cache
        for seed in seeds:
            for recipe in ("vault-ppo", "vault-grpo"):
                with (
                    train(recipe, [f"run.seed={seed}"]) as run,
                    train(recipe, [f"run.seed={seed}", "algorithm.shuffle_rewards=true"]) as control,
                ):
                    true = run.rows("eval/val/reward")
                    shuffled = control.rows("eval/val/reward")
                rewards = (f"{row['eval/val/reward']:.3f}" for row in (true[0], true[-1], shuffled[-1]))
                print_row(f"`{recipe}`", seed, *rewards, f"{run.wall_seconds:.0f}")


if __name__ == "__main__":
    main()
