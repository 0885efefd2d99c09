"""What each worker did during some steps, and what held those steps back."""

from typing import Any

import numpy as np
from pydantic import ValidationError

from freewheel.config.recipe import Recipe
from freewheel.dashboard.episodes import evenly_spaced
from freewheel.dashboard.run_reader import RunReader
from freewheel.monitoring.step_times import find_bottleneck, shares_of

SLICES = 800
TICKS = 400


def device_usage(run: RunReader, first: int, last: int) -> dict[str, Any]:
    with run.refreshed():
        steps, ends = run.metrics.column("time/elapsed")
        _, durations = run.metrics.column("time/step")
        inside = np.flatnonzero((steps >= first) & (steps <= last))
        start, end = run.timeline.extent
        if len(inside) and len(durations) == len(ends):
            start = max(start, ends[inside[0]] - durations[inside[0]])
            if last <= steps[-1] or run.status() == "finished":  # otherwise the step under way shows too
                end = ends[inside[-1]]
        if end <= start or (len(steps) and not len(inside)):
            return {"workers": []}
        slices = run.timeline.shares(np.linspace(start, end, SLICES + 1))
    shares = {}
    for worker, activities in slices.items():
        shares[worker] = shares_of({name: float(values.mean()) for name, values in activities.items()})
    bottleneck = run.summary().get("bottleneck") if len(inside) == len(steps) else None
    if not bottleneck and len(inside):
        bottleneck = _bottleneck(run, shares)
    workers = []
    for worker in sorted(slices, key=_sort_key):
        percents = {
            name: np.rint(100 * values).astype(int).tolist() for name, values in slices[worker].items()
        }
        workers.append({"name": worker, "shares": shares[worker], "slices": percents})
    ticks = inside[evenly_spaced(len(inside), TICKS)]
    return {
        "start": float(start),
        "end": float(end),
        "steps": [[int(steps[index]), float(ends[index])] for index in ticks],
        "workers": workers,
        "bottleneck": bottleneck,
    }


def _bottleneck(run: RunReader, shares: dict[str, dict[str, float]]) -> dict[str, str] | None:
    """Only the summary has the controller's own share, so this never names the controller."""
    try:
        recipe = Recipe.model_validate(run.recipe())
    except ValidationError:
        return None
    name, advice = find_bottleneck(shares, 0.0, recipe)
    return {"name": name, "advice": advice}


def _sort_key(worker: str) -> tuple[bool, str, int, str]:
    """Trainers first, and engine 10 after engine 9."""
    return not worker.startswith("trainer"), worker.partition(" ")[0], len(worker), worker
