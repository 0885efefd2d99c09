"""Trains `vault-grpo` with each preset at its defaults, with experts and with LoRA, two runs at a time."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from distillation import trained_teacher
from measure import print_header, print_row, train

from freewheel.config.sections.algorithm import PRESETS

VARIANTS = {name: f"algorithm.name={name}" for name in PRESETS} | {
    "experts": "model.name=tiny-moe",
    "lora": "lora.rank=16 trainer.lr=1e-3",
}


def measure(teacher_run: Path, name: str) -> tuple[object, ...]:
    variant = VARIANTS[name]
    seed = list(VARIANTS).index(name)
    overrides = [
        "warm_start.seed=0",
        f"run.seed={seed}",
        "trainer.threads=1",
        "evaluator.threads=1",
        *variant.split(),
    ]
    if name == "distill":
        overrides.append(f"algorithm.teacher={trained_teacher(teacher_run)}")
    with train("vault-grpo", overrides) as run:
        first, *_, last = (f"{row['eval/val/reward']:.3f}" for row in run.rows("eval/val/reward"))
        alerts = ", ".join(f"`{row['alarm']}`" for row in run.events("alert"))
        return f"`{variant}`", first, last, len(run.events("collapse")), alerts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--teacher-run", type=Path, default=Path("runs/vault-teacher"))
    arguments = parser.parse_args()
    measure_variant = partial(measure, arguments.teacher_run.absolute())
    first, *others = arguments.variants
    print_header("Overrides", "Step 0", "Step 60", "Collapse alarms", "Alerts")
    print_row(*measure_variant(first))  # alone, since it may have to make the warm start
    with ThreadPoolExecutor(2) as pool:
        for row in pool.map(measure_variant, others):
            print_row(*row)


if __name__ == "__main__":
    main()
