"""Makes the study's runs, and writes their tables and plots into docs/study.md.

Finished runs are kept in the results folder, so it goes on where it was stopped.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from study_report import HEADER, area, clipped, estimate, final, plot, scores, table, write_part
from study_runs import SIGNS, VAULT, Result, Setting, result_of

PILOT_SEEDS = (100, 101)
"""They choose the learning rates, so no reported run uses them."""
RATES = (1.5e-3, 3e-3, 6e-3)
MIDDLE_RATE = f"trainer.lr={RATES[1]}"
STALE = 32
PRESETS = (
    *("grpo", "ppo-ewma", "decoupled-ppo", "dppo", "m2po", "cispo", "gspo", "sapo"),
    *("dr-grpo", "maxrl", "dapo", "ppo"),
)
SAME_WHEN_FRESH = {"m2po": "decoupled-ppo", "cispo": "decoupled-ppo", "gspo": "grpo", "sapo": "grpo"}
"""With one update a step every ratio is 1, so each of these has the gradient of another preset."""
PLOTTED = ("grpo", "ppo-ewma", "decoupled-ppo", "gspo", "dppo", "maxrl")


def preset(name: str, staleness: int, *overrides: str) -> tuple[str, ...]:
    return f"algorithm.name={name}", f"schedule.max_staleness={staleness}", *overrides


def mean_age(updates: float) -> str:
    return f"algorithm.ewma_beta={updates / (updates + 1):.3f}"


def runs(folder: Path, setting: Setting, overrides: Sequence[str]) -> list[Result]:
    return [result_of(folder, setting, overrides, seed) for seed in range(setting.seeds)]


def pilot_areas(folder: Path, overrides: Sequence[str]) -> dict[float, float]:
    areas = {}
    for rate in RATES:
        pilots = [result_of(folder, SIGNS, [*overrides, f"trainer.lr={rate}"], seed) for seed in PILOT_SEEDS]
        areas[rate] = fmean(map(area, pilots))
    return areas


def at_best_rate(folder: Path, overrides: Sequence[str]) -> tuple[str, ...]:
    areas = pilot_areas(folder, overrides)
    return *overrides, f"trainer.lr={max(areas, key=areas.__getitem__)}"


def presets(folder: Path) -> list[str]:
    blocks = []
    panels = {}
    for staleness in (0, STALE):
        rows = []
        curves = {}
        for name in PRESETS:
            if staleness == 0 and name in SAME_WHEN_FRESH:
                continue
            arm = preset(name, staleness)
            areas = pilot_areas(folder, arm)
            pilots = [
                f"**{value:.2f}**" if value == max(areas.values()) else f"{value:.2f}"
                for value in areas.values()
            ]
            curves[name] = runs(folder, SIGNS, at_best_rate(folder, arm))
            rows.append((f"`{name}`", *scores(curves[name]), ", ".join(pilots)))
        if staleness == 0:
            shuffled = (*at_best_rate(folder, preset("grpo", 0)), "algorithm.shuffle_rewards=true")
            rows.append(("Control: `grpo` with shuffled rewards", *scores(runs(folder, SIGNS, shuffled)), ""))
        blocks.append(table([f"Staleness {staleness}", *HEADER, "Pilots' area by rate"], rows))
        panels[f"Staleness {staleness}"] = {name: curves[name] for name in PLOTTED if name in curves}
    return [plot("presets", panels), *blocks]


def default(folder: Path) -> list[str]:
    rows = []
    for name in ("grpo", "maxrl", "gspo", "ppo-ewma", "decoupled-ppo"):
        rows.append((f"`{name}`", *scores(runs(folder, SIGNS, preset(name, 4, MIDDLE_RATE)))))
    return [table(["Staleness 4", *HEADER], rows)]


def ewma(folder: Path) -> list[str]:
    # Over four times the age, this range allows the growth that the usual one does.
    wide = (f"algorithm.clip_low={1 - 0.8**4}", f"algorithm.clip_high={1.2**4 - 1}")
    fresh = {
        "`decoupled-ppo`": preset("decoupled-ppo", 0),
        "Age 2": preset("ppo-ewma", 0),
        "Age 8": preset("ppo-ewma", 0, mean_age(8)),
        "Age 8, clipped at 0.41 and 2.07": preset("ppo-ewma", 0, mean_age(8), *wide),
    }
    base = preset("ppo-ewma", STALE, MIDDLE_RATE)
    capped = (*base, "algorithm.correction=truncate")
    stale = {
        "`decoupled-ppo`": preset("decoupled-ppo", STALE, MIDDLE_RATE),
        "Age 2": base,
        "Age 8": (*base, mean_age(8)),
        "Age 2, weight capped at 100": (*capped, "algorithm.correction_high=100"),
        "Age 2, weight capped at 2": (*capped, "algorithm.correction_high=2"),
    }
    stale_vault = {
        "`decoupled-ppo`": preset("decoupled-ppo", STALE),
        "Age 2": preset("ppo-ewma", STALE),
        "`grpo`": preset("grpo", STALE),
    }
    tables = (
        ("Vault, staleness 0", VAULT, fresh),
        (f"Vault, staleness {STALE}", VAULT, stale_vault),
        (f"Signs, staleness {STALE}", SIGNS, stale),
    )
    blocks = []
    for title, setting, arms in tables:
        rows = []
        for name, arm in arms.items():
            seeds = runs(folder, setting, arm)
            rows.append((name, estimate(seeds, area), estimate(seeds, final), clipped(seeds)))
        blocks.append(table([title, "Area", "Final", "Tokens clipped"], rows))
    return blocks


def scaled(
    batch: int, episodes: int, rate: float, warmup: int, power: float, *, betas: bool
) -> tuple[str, ...]:
    """`rate` and `warmup` are for a batch of 16. The rate grows with the batch to this `power`."""
    growth = batch // 16
    decays = (f"trainer.beta1={0.9**growth}", f"trainer.beta2={0.999**growth}") if betas else ()
    return preset(
        "ppo-ewma",
        0,
        mean_age(2 / growth),
        f"trainer.batch_size={batch}",
        f"run.steps={episodes // batch}",
        f"trainer.lr={rate * growth**power}",
        f"trainer.warmup_steps={warmup // growth}",
        *decays,
    )


def batches(folder: Path) -> list[str]:
    # The episodes, and the rate and the steps of warm-up at a batch of 16.
    bases = {SIGNS: (5120, 7e-4, 16), VAULT: (1280, 1.4e-4, 8)}
    # Each has a batch, the power for its rate, and whether Adam's betas are scaled.
    rules = {
        SIGNS: (
            *((16, 0, False), (64, 0.5, False), (256, 0.5, False)),
            *((64, 0.5, True), (256, 0.5, True), (256, 0, False)),
        ),
        VAULT: ((16, 0, False), (64, 0.5, True), (256, 0.5, True), (256, 1, True)),
    }
    rows = []
    panels = {}
    for setting, base in bases.items():
        curves = {}
        for batch, power, betas in rules[setting]:
            seeds = runs(folder, setting, scaled(batch, *base, power, betas=betas))
            rate = f"x{(batch / 16) ** power:g}"
            cells = (setting.name.capitalize(), batch, rate, "scaled" if betas else "default")
            rows.append((*cells, estimate(seeds, area), estimate(seeds, final)))
            curves[f"{batch}, rate {rate}{', betas scaled' if betas else ''}"] = seeds
        panels[setting.name.capitalize()] = curves
    return [plot("batches", panels), table(["Task", "Batch", "Rate", "Adam's betas", "Area", "Final"], rows)]


def main() -> None:
    parts = {part.__name__: part for part in (presets, default, ewma, batches)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("runs/study"))
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    for name in arguments.parts:
        write_part(name, parts[name](arguments.results.absolute()))
    print("Wrote docs/study.md. Read its prose against the new figures.")


if __name__ == "__main__":
    main()
