"""What each kind of work costs one device, and how to read that from a run."""

import json
from contextlib import closing, suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from freewheel.commands.plan.workload import Workload
from freewheel.engines.cost_model import COSTS
from freewheel.errors import InputError
from freewheel.store.episodes import EpisodeReader
from freewheel.store.files import read_lines
from freewheel.store.folder import RunFolder

EPISODES_READ = 2048


@dataclass(frozen=True)
class Costs:
    decode_seconds: float
    token_seconds: float
    prefill_seconds: float
    train_seconds: float
    """For each distinct token of a batch, over all of its epochs."""
    sync_seconds: float = 0.0
    """For which the trainer and the engines pause after a step."""
    switch_seconds: float = 0.0
    """To lend a trainer's device and take it back."""
    overhead_seconds: float = 0.0
    """The rest of a step, which more ranks don't shorten: planning, recording and checkpoints."""
    turn_seconds: float = 0.0
    """The controller's work to start an episode or a turn, or to continue one that a sync has cut."""
    cores: float = 0
    """The machine's, if its cores are the devices. With none to spare, the controller shares them."""


def measure(run: RunFolder) -> tuple[dict[str, float], Workload]:
    summary = {}
    with suppress(FileNotFoundError, ValueError):
        summary = json.loads(run.summary.read_bytes())
    if not summary.get("costs") or "workers" not in summary:
        raise InputError(
            f"{run.path} has no costs yet. A run writes them when it finishes or is stopped after a step."
        )
    # The summary covers only the steps since the run was last resumed.
    rows: list[dict[str, Any]] = []
    elapsed, spent = summary["training_seconds"], 0.0
    for row in reversed([row for row in read_lines(run.metrics) if "time/step" in row]):
        if (spent := spent + row["time/step"]) > elapsed * 1.001 and rows:
            break
        rows.append(row)
    ranks = [shares for name, shares in summary["workers"].items() if name.startswith("trainer")]
    each_step = {name: fmean(shares[name] for shares in ranks) * elapsed / len(rows) for name in ranks[0]}
    fits = summary["costs"]
    if not (training := [fit["train_seconds"] for fit in fits.values() if "train_seconds" in fit]):
        raise InputError(f"{run.path} trained on nothing, so it can't say what that costs. Use another run.")
    # A lent trainer may compute in other weights than an engine, so engines speak first.
    sampling = [fit for name, fit in fits.items() if name.startswith("engine")]
    sampling = sampling or [fit for fit in fits.values() if COSTS[0] in fit]
    occupied = fmean(row["time/step"] - row["time/wait"] for row in rows)
    played = ("train/episodes", "schedule/stale", "schedule/filtered")
    turns = sum((row.get("train/turns", 0) + 1) * row[count] for row in rows for count in played)
    costs = {name: fmean(fit[name] for fit in sampling) for name in COSTS if sampling} | {
        "train_seconds": fmean(training),
        "sync_seconds": each_step["syncing"],
        "switch_seconds": each_step["switching"],
        "overhead_seconds": max(0.0, occupied - each_step["training"] - each_step["syncing"]),
        "turn_seconds": summary["workers"]["controller"]["busy"] * elapsed / max(1, turns),
        "cores": summary.get("cores", 0),
    }
    with closing(EpisodeReader(run.episodes)) as reader:
        return costs, Workload.of_episodes(reader.rows(last=EPISODES_READ))
