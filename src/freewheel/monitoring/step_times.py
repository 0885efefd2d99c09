"""Where the time of the training steps went, and what held them back."""

import math
import time
from collections import defaultdict
from typing import Any

from freewheel.config.recipe import Recipe
from freewheel.engines.router import Router
from freewheel.records import Span
from freewheel.store.journal import Journal

ACTIVITIES = ("generating", "training", "syncing", "switching", "checkpointing", "playing")
SATURATED = 0.8
"""The share of its time from which a worker counts as always busy."""


class StepTimes:
    """Counts from the first weights being published to the last step's end, so not start-up."""

    def __init__(self, recipe: Recipe, journal: Journal, router: Router) -> None:
        self._recipe = recipe
        self._journal = journal
        self._router = router
        self._seconds: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(ACTIVITIES, 0.0))
        self._start = math.inf
        self._end = math.inf
        self._controller_seconds = 0.0
        self._first_step = journal.step

    def open(self) -> None:
        self._start = time.monotonic()
        self._controller_seconds = -time.process_time()

    def close(self) -> None:
        if self._start < math.inf and self._end == math.inf:
            self._end = time.monotonic()
            self._controller_seconds += time.process_time()

    def add(self, worker: str, spans: list[Span]) -> None:
        seconds = self._seconds[worker]
        if spans:
            self._journal.spans(worker, spans)
        for span in spans:
            inside = min(span.end, self._end) - max(span.start, self._start)
            if inside > 0:
                seconds[span.activity] += span.busy * inside / (span.end - span.start)

    def summary(self) -> dict[str, Any]:
        self.close()
        if self._journal.step == self._first_step:
            return {}
        elapsed = self._end - self._start
        workers = {}
        for worker, activities in self._seconds.items():
            workers[worker] = shares_of({name: seconds / elapsed for name, seconds in activities.items()})
        controller = round(self._controller_seconds / elapsed, 4)
        name, advice = find_bottleneck(workers, controller, self._recipe, self._router.env_share)
        return {
            "training_seconds": round(elapsed, 3),
            "workers": workers | {"controller": {"busy": controller}},
            "bottleneck": {"name": name, "advice": advice},
        }


def shares_of(activities: dict[str, float]) -> dict[str, float]:
    """A worker's share of time in every activity, with how much it was `busy` and `idle` in all."""
    busy = sum(activities.values())
    shares = {"busy": busy, "idle": 1 - busy} | dict.fromkeys(ACTIVITIES, 0.0) | activities
    return {name: round(share, 4) for name, share in shares.items()}


def find_bottleneck(
    workers: dict[str, dict[str, float]], controller: float, recipe: Recipe, env_share: float | None = None
) -> tuple[str, str]:
    """The bottleneck's name, and advice on relieving it.

    `controller` is the share of time that the controller's process was busy. `env_share` is
    `Router.env_share`, if that is known.
    """
    trainer = workers.get("trainer") or shares_of({})
    engines = [shares["busy"] for name, shares in workers.items() if name.startswith("engine")]
    stepping = trainer["busy"] - trainer["generating"]
    generating = max([*engines, trainer["generating"]])
    playing = max((shares["playing"] for shares in workers.values()), default=0.0)
    if trainer["checkpointing"] > max(0.2, trainer["training"]):
        return "checkpointing", "Raise checkpoint.every."
    if playing > max(SATURATED / 2, stepping, generating, controller):
        return "rollout workers", "Raise rollout.workers."
    if controller > max(SATURATED / 2, stepping, generating):
        return "controller", _controller_advice(recipe)
    if engines and recipe.schedule.staleness_bound == 0 and stepping + generating > SATURATED:
        return "taking turns", f"{_allow_overlap(recipe)}."
    # With no engine of its own a run trains and generates on one device, and their shares add up.
    if (max(stepping, generating) if engines else trainer["busy"]) < SATURATED * 0.75:
        return _explain_idle_workers(recipe, env_share)
    if stepping >= generating:
        epochs = ", or lower trainer.epochs" if recipe.trainer.epochs > 1 else ""
        return "training", f"Give the trainer more (trainer.threads, trainer.devices){epochs}."
    if recipe.colocates:
        return "generation", "Raise engine.workers, or lower rollout.max_turn_tokens."
    return "generation", 'Set schedule.mode = "hybrid", or raise engine.workers.'


def _controller_advice(recipe: Recipe) -> str:
    if recipe.rollout.workers:
        return "See what still passes through it, in docs/rollout-workers.md. Evaluating less often may help."
    inside = [source.name for source in recipe.source if not source.tool_workers]
    if inside:
        return f"With tools.workers = 0, the environment of {', '.join(inside)} runs in it. Give it workers."
    return "Set rollout.workers, so that other processes tokenise and store the episodes."


def _allow_overlap(recipe: Recipe) -> str:
    if recipe.schedule.mode != "sync":
        return "Raise schedule.max_staleness"
    staleness = "" if recipe.schedule.max_staleness else " and schedule.max_staleness above 0"
    return f'Set schedule.mode = "async"{staleness}'


def _explain_idle_workers(recipe: Recipe, env_share: float | None) -> tuple[str, str]:
    if env_share is None:
        return "unclear", "The workers were often idle, and nothing records what the episodes waited for."
    if env_share <= 0.5:
        return (
            "unclear",
            "The workers were often idle, but episodes spent most of their time generating. The run may be "
            "too short for training and generation to overlap, or the machine busy with other work.",
        )
    finding = f"Episodes spend {env_share:.0%} of their time waiting for the environment."
    return "environment", f"{finding} {_allow_overlap(recipe)} to run more at once."
