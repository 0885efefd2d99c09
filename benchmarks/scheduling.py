"""Compares scheduling modes on the tiny model, as medians over paired runs."""

import argparse
import statistics
from dataclasses import dataclass

from measure import print_header, print_row, train


@dataclass(frozen=True)
class Comparison:
    shared: list[str]
    candidate: list[str]
    baseline: list[str]
    steps: int = 40
    untimed_steps: int = 10


HYBRID, ASYNC = ["schedule.mode=hybrid"], ["schedule.mode=async"]
# The fastest way to take turns here: both workers generate, on a core each, and then the trainer steps.
SYNC = ["schedule.mode=hybrid", "schedule.max_staleness=0"]
NO_EVALUATION = "eval=[]"
LATENCY = [f"source.vault.options.{option}" for option in ("latency_median=0.1", "latency_sigma=1.5")]
COMPARISONS = {
    "hybrid-vs-sync": Comparison([NO_EVALUATION], HYBRID, SYNC),
    "hybrid-vs-plain-sync": Comparison([NO_EVALUATION], HYBRID, ["schedule.mode=sync"]),
    "generation-bound": Comparison([NO_EVALUATION], HYBRID, ASYNC),
    "training-bound": Comparison(
        [NO_EVALUATION, "trainer.epochs=4", "trainer.lr=1e-4"], HYBRID, ASYNC, 25, 5
    ),
    "evaluation": Comparison([], [], [NO_EVALUATION]),
    "latency": Comparison([NO_EVALUATION, *LATENCY, "schedule.max_staleness=8"], HYBRID, SYNC, 50, 20),
}


def measure(comparison: Comparison, side: list[str], seed: int) -> tuple[float, float, float]:
    """Steps a second, the least busy worker's share, and the ratio of generating to training time."""
    same_start = ["warm_start.seed=0", f"run.seed={seed}", f"run.steps={comparison.steps}"]
    with train("vault-ppo", [*same_start, *comparison.shared, *side]) as run:
        seconds = run.total("time/step", skip=comparison.untimed_steps)
        workers = [shares for name, shares in run.summary["workers"].items() if name in ("trainer", "engine")]
    generating, training = (sum(shares[name] for shares in workers) for name in ("generating", "training"))
    speed = (comparison.steps - comparison.untimed_steps) / seconds
    return speed, min(shares["busy"] for shares in workers), generating / training


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(COMPARISONS)}; default: all")
    parser.add_argument("--pairs", type=int, default=3)
    arguments = parser.parse_args()
    print_header(
        "Comparison", "Steps a second", "Baseline", "Ratio", "Least busy worker", "Generating : training"
    )
    for name in arguments.names or COMPARISONS:
        comparison, rows = COMPARISONS[name], []
        for seed in range(arguments.pairs):
            speed, busy, _ = measure(comparison, comparison.candidate, seed)
            baseline, _, balance = measure(comparison, comparison.baseline, seed)
            rows.append((speed, baseline, speed / baseline, busy, balance))
        print_row(f"`{name}`", *(f"{statistics.median(column):.2f}" for column in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
