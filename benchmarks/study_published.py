"""The five arms of the published study, under its protocol. Each is a whole run of `freewheel train`.

Finished runs are kept in the results folder, so it goes on where it was stopped.
"""

import argparse
import json
import subprocess
import sys
import zlib
from pathlib import Path
from statistics import fmean

import numpy as np
from measure import Measured, print_header, print_row, spread, train, vault_start

SEGMENTS = "algorithm.segment_tokens=32"
CENTRED = ("algorithm.name=grpo", "algorithm.divide_by_std=false")
ARMS = {
    "Full GRPO": (*CENTRED, "algorithm.normalizer=token"),
    "Compacted GRPO": (*CENTRED, SEGMENTS),
    "Segment-normalised GRPO": (*CENTRED, SEGMENTS, "algorithm.divide_by_segments=true"),
    "Compacted PPO": (
        *("algorithm.name=ppo", "algorithm.advantage=segment-value", "algorithm.normalizer=sequence"),
        *(SEGMENTS, "trainer.value_lr=3e-3"),
    ),
    "Vanilla PPO": ("algorithm.name=ppo", "algorithm.gae_lambda=0.95", "trainer.value_lr=3e-3"),
}
COMMON = (
    *("rollout.temperature=0.7", "check.enabled=false", "checkpoint.every=1000"),
    "schedule.stragglers=retry",
)
PROTOCOL = ("trainer.lr=1e-4", "schedule.max_staleness=8", "trainer.threads=1", "evaluator.threads=1")
UNSEEN_DEPTHS = (8, 12)
DEEPER = ", ".join(
    f'{{name="depth{depth}", options={{depths=[{depth}]}}, samples=4, temperature=0.7, max_tasks=24, '
    "every=1000, max_episode_tokens=2048}"
    for depth in UNSEEN_DEPTHS
)
COLUMNS = ("Best validation", "Area", "Residual", "pass@4, depths 8 and 12")


def curate(folder: Path) -> None:
    """The protocol's 588 training and 72 validation tasks."""
    if (folder / "val.jsonl").exists():
        return
    command = [sys.executable, "-m", "freewheel", "curate", "vault-grpo", str(folder / "sweep"), *COMMON]
    subprocess.run([*command, "--keep", "720", "--val-share", "0.14"], check=True)
    for split, count in (("train", 588), ("val", 72)):
        lines = (folder / "sweep" / f"{split}.jsonl").read_text().splitlines(keepends=True)[:count]
        if len(lines) < count:
            raise SystemExit(f"The sweep kept only {len(lines)} tasks for {split}. Raise --keep here.")
        (folder / f"{split}.jsonl").write_text("".join(lines))


def figures(run: Measured) -> dict[str, float]:
    """By column. Only the compacted GRPO arms have a residual."""
    rows = run.rows("eval/val/reward")
    rewards = [row["eval/val/reward"] for row in rows]
    deeper = [f"eval/depth{depth}/pass@4" for depth in UNSEEN_DEPTHS]
    found = {
        "Best validation": max(rewards),
        "Area": float(np.trapezoid(rewards, [row["step"] for row in rows]) / rows[-1]["step"]),
        "pass@4, depths 8 and 12": fmean(run.rows(key)[-1][key] for key in deeper),
    }
    if residuals := [row["train/baseline_residual"] for row in run.rows("train/baseline_residual")]:
        found["Residual"] = fmean(residuals)
    return found


def result_of(folder: Path, arm: str, steps: int, seed: int) -> dict[str, float]:
    overrides = [*COMMON, *PROTOCOL, *ARMS[arm], f"run.steps={steps}", f"run.seed={seed}"]
    file = folder / f"arm_{zlib.crc32(' '.join(overrides).encode()):08x}.json"
    if not file.exists():
        overrides += [f"model.name={vault_start(folder)}", "warm_start=false"]
        curate(folder)
        overrides.append(f"source.vault.tasks={folder / 'train.jsonl'}")
        overrides.append(f'eval=[{{name="val", tasks={json.dumps(str(folder / "val.jsonl"))}}}, {DEEPER}]')
        with train("vault-grpo", overrides) as run:
            file.write_text(json.dumps(figures(run)))
    return json.loads(file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("runs/published"))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    folder = arguments.results.absolute()
    print_header("Arm", *COLUMNS)
    for arm in arguments.arms:
        seeds = [result_of(folder, arm, arguments.steps, seed) for seed in range(arguments.seeds)]
        cells = [spread([seed[name] for seed in seeds]) if name in seeds[0] else "" for name in COLUMNS]
        print_row(arm, *cells)


if __name__ == "__main__":
    main()
