"""The alarms on seeded streams; a collapse and its rollback, and growth over a long run, on `vault-ppo`."""

import argparse
import re
from collections import Counter
from contextlib import suppress

import psutil
from measure import Measured, print_header, print_row, train
from reward_streams import Trend, streams

# Every run starts from one warm start, and its seed decides the order of tasks and the sampling.
WARM = "warm_start.seed=0"
BURST_STEP = 26
STEPS = 90
SOAK_STEPS = 2000
WARM_UP_STEPS = 200
HEALTHY_STREAMS: dict[Trend, int] = {"steady": 1575, "rise": 315}
FALLING_STREAMS: dict[Trend, int] = {"fall": 945, "slide": 315}


def alarms() -> None:
    print_header("Healthy streams", "Count", "With a collapse")
    for trend, count in HEALTHY_STREAMS.items():
        print_row(trend, count, sum(stream.first_collapse() is not None for stream in streams(trend, count)))
    print()
    outcomes = ("in time", "later", "never", "before it began")
    print_header(
        "Streams", "The batch can show it", "Count", *(f"Collapse {outcome}" for outcome in outcomes)
    )
    for trend, count in FALLING_STREAMS.items():
        found: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
        for stream in streams(trend, count):
            step = stream.first_collapse()
            if step is None:
                outcome = "never"
            elif step < stream.start:
                outcome = "before it began"
            else:
                outcome = "in time" if step <= stream.deadline else "later"
            found[stream.is_detectable][outcome] += 1
        for is_detectable, counts in found.items():
            print_row(
                trend,
                "yes" if is_detectable else "no",
                counts.total(),
                *(counts[outcome] for outcome in outcomes),
            )


def first_step_with(run: Measured, event: str) -> int | str:
    rows = run.events(event)
    return rows[0]["step"] if rows else "none"


def collapse() -> None:
    print_header("Seed", "Burst", "First alert", "Collapse", "Returned to", f"Validation at step {STEPS}")
    for seed, factor in enumerate([10, 30, 100]):
        burst = f"trainer.lr_changes={{{BURST_STEP}={factor},{BURST_STEP + 3}=1}}"
        with train(
            "vault-ppo",
            [WARM, f"run.seed={seed}", f"run.steps={STEPS}", burst],
        ) as run:
            steps = [first_step_with(run, "alert"), first_step_with(run, "collapse")]
            targets = ", ".join(str(row["restores"]) for row in run.events("rollback"))
            print_row(
                seed,
                f"{factor}x",
                *steps,
                targets,
                f"{run.rows('eval/val/reward')[-1]['eval/val/reward']:.3f}",
            )


def soak() -> None:
    memory: dict[int, list[int]] = {}
    disk: list[Counter[str]] = []

    def sample(run: Measured) -> None:
        saved = [int(path.name.removeprefix("step_")) for path in run.folder.glob("checkpoints/step_*")]
        if not WARM_UP_STEPS <= max(saved, default=0) < SOAK_STEPS - 10:
            return
        sizes: Counter[str] = Counter()
        disk.append(sizes)
        with suppress(OSError, psutil.Error):
            for process in psutil.Process().children(recursive=True):
                memory.setdefault(process.pid, []).append(process.memory_info().rss)
                if process.pid not in names:
                    depth = len(process.parents()) - len(psutil.Process().parents())
                    names[process.pid] = ("controller", "process that forks", "environment worker")[depth - 1]
            for file in run.folder.rglob("*"):
                sizes[file.relative_to(run.folder).parts[0].removesuffix("-wal")] += file.stat().st_size

    names: dict[int, str] = {}
    overrides = [
        WARM,
        f"run.steps={SOAK_STEPS}",
        "trainer.batch_size=8",
        "schedule.max_staleness=8",
        "trainer.lr=1e-4",
        "tools.workers=1",
    ]
    with train("vault-ppo", [*overrides, "eval.val.every=50", "store.keep_steps=50"], sample) as run:
        started = " ".join(row["message"] for row in run.events("workers"))
        names |= {int(pid): name for name, pid in re.findall(r"(\w+) \(pid (\d+)\)", started)}
        print_header("Process", f"MB at step {WARM_UP_STEPS}", "MB at the end", "Growth", "Most growth")
        for pid, sizes in memory.items():
            growth = (f"{size / sizes[0] - 1:.1%}" for size in (sizes[-1], max(sizes)))
            print_row(names[pid], f"{sizes[0] / 1e6:.0f}", f"{sizes[-1] / 1e6:.0f}", *growth)
        print()
        print_header("In the folder", "Most MB, first half", "Most MB, second half")
        for name in ("checkpoints", "episodes.db", "metrics.jsonl", "spans.jsonl"):
            megabytes = [folder[name] / 1e6 for folder in disk]
            middle = len(megabytes) // 2
            print_row(f"`{name}`", f"{max(megabytes[:middle]):.1f}", f"{max(megabytes[middle:]):.1f}")
        alerts = Counter(row["alarm"] for row in run.events("alert"))
        print(f"\nAlerts: {dict(alerts)}, collapses: {len(run.events('collapse'))}")


def main() -> None:
    parts = {part.__name__: part for part in (alarms, collapse, soak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    chosen = parser.parse_args().part
    for name in [chosen] if chosen else parts:
        parts[name]()
        print()


if __name__ == "__main__":
    main()
