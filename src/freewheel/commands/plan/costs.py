"""What each kind of work costs one device, and how to read that from a run."""

import json
from contextlib import closing, suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from freewheel.commands.plan.memory import ModelSize
from freewheel.commands.plan.traffic import Links, Traffic, TrainingTime
from freewheel.commands.plan.workload import Workload
from freewheel.config.loading import load_recipe
from freewheel.engines.cost_model import COSTS
from freewheel.errors import InputError
from freewheel.store.episodes import EpisodeReader
from freewheel.store.files import read_lines
from freewheel.store.folder import RunFolder

EPISODES_READ = 2048
MOST_EXCHANGING = 0.5
"""The most of a measured training time that is put down to exchanges, since links' speeds are assumed."""


@dataclass(frozen=True)
class Costs:
    """The seconds that each kind of work takes, which is all that a simulation knows of the hardware."""

    decode_seconds: float
    token_seconds: float
    prefill_seconds: float
    train_seconds: float
    """The time to train on one distinct token of a batch, over all of its epochs."""
    sync_seconds: float = 0.0
    """How long the trainer and the engines pause after a step."""
    switch_seconds: float = 0.0
    """To switch a trainer's device to generating and back."""
    overhead_seconds: float = 0.0
    """The rest of a step, which more ranks don't shorten: planning, recording and checkpoints."""
    turn_seconds: float = 0.0
    """The work to start an episode or a turn, or to continue one that a sync aborted."""
    controller_share: float = 0.2
    """How much of that stays in the controller if there are rollout workers. The default is an assumption."""
    teacher_seconds: float = 0.0
    """A local teacher's time to score one distinct token."""
    cores: float = 0
    """The number of cores, if they are the devices. With none to spare, the controller shares them."""


def measure(run: RunFolder, links: Links) -> tuple[dict[str, float], Workload]:
    summary = {}
    with suppress(FileNotFoundError, ValueError):
        summary = json.loads(run.summary.read_bytes())
    if not summary.get("costs") or "workers" not in summary:
        raise InputError(
            f"{run.path} has no costs yet. A run writes them when it finishes or is stopped after a step."
        )
    elapsed = summary["training_seconds"]
    rows = _last_steps(run, elapsed)
    ranks = [shares for name, shares in summary["workers"].items() if name.startswith("trainer")]
    per_step = {}
    for activity in ranks[0]:
        per_step[activity] = fmean(shares[activity] for shares in ranks) * elapsed / len(rows)
    fits = summary["costs"]
    training = [fit["train_seconds"] for fit in fits.values() if "train_seconds" in fit]
    if not training:
        raise InputError(f"{run.path} trained on nothing, so it can't say what that costs. Use another run.")
    # A colocated trainer may generate in another dtype than an engine, so engines' costs are preferred.
    sampling = [fit for name, fit in fits.items() if name.startswith("engine")]
    sampling = sampling or [fit for fit in fits.values() if COSTS[0] in fit]
    occupied = fmean(row["time/step"] - row["time/wait"] for row in rows)
    episode_counts = ("train/episodes", "schedule/stale", "schedule/filtered")
    turns = sum((row.get("train/turns", 0) + 1) * row[count] for row in rows for count in episode_counts)
    # Switching back delays a step, and the simulation adds that itself.
    explained = per_step["training"] + per_step["syncing"] + per_step["switching"] / 2
    teaching = [fit["teacher_seconds"] for fit in fits.values() if "teacher_seconds" in fit]
    if teaching:  # so it adds the wait for a local teacher
        explained += fmean(row.get("time/teacher", 0) for row in rows)
    controlling = summary["workers"]["controller"]["busy"] * elapsed / max(1, turns)
    costs = {
        "train_seconds": _without_exchanges(fmean(training), run, links),
        "sync_seconds": per_step["syncing"],
        "switch_seconds": per_step["switching"],
        "overhead_seconds": max(0.0, occupied - explained),
        "turn_seconds": controlling,
        "cores": summary.get("cores", 0),
    }
    if teaching:
        costs["teacher_seconds"] = fmean(teaching)
    playing = [fit["turn_seconds"] for fit in fits.values() if "turn_seconds" in fit]
    if playing:
        costs["turn_seconds"] += fmean(playing)
        costs["controller_share"] = controlling / costs["turn_seconds"]
    if sampling:
        for name in COSTS:
            costs[name] = fmean(fit[name] for fit in sampling)
    with closing(EpisodeReader(run.episodes)) as reader:
        return costs, Workload.of_episodes(reader.rows(last=EPISODES_READ))


def _without_exchanges(train_seconds: float, run: RunFolder, links: Links) -> float:
    """The run's time includes the exchanges of its own mesh, and a simulation adds the planned one's."""
    recipe = load_recipe(run.recipe, runs_episodes=False)
    mesh = recipe.trainer.mesh
    if mesh.context == mesh.experts == 1:
        return train_seconds
    traffic = Traffic.of(recipe, ModelSize.of_recipe(recipe), mesh.ranks)
    exchange_seconds = TrainingTime(recipe, traffic, links).exchange_seconds
    return train_seconds - min(exchange_seconds, MOST_EXCHANGING * train_seconds)


def _last_steps(run: RunFolder, seconds: float) -> list[dict[str, Any]]:
    """The metrics of the steps that the summary covers: those since the run was last resumed."""
    steps = [row for row in read_lines(run.metrics) if "time/step" in row]
    rows: list[dict[str, Any]] = []
    spent = 0.0
    for row in reversed(steps):
        spent += row["time/step"]
        if spent > seconds * 1.001 and rows:
            break
        rows.append(row)
    return rows
