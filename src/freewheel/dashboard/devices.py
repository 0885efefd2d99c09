"""What each worker did during some steps, and what held those steps back."""

from typing import Any

import numpy as np
from pydantic import ValidationError

from freewheel.config.recipe import Recipe
from freewheel.dashboard.episodes import spread
from freewheel.dashboard.run_reader import RunReader
from freewheel.monitoring.step_times import find_bottleneck, shares_of

SLICES, TICKS = 800, 400


def device_usage(run: RunReader, first: int, last: int) -> dict[str, Any]:
    with run.caught_up():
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
    shares = {
        worker: shares_of({activity: float(each.mean()) for activity, each in activities.items()})
        for worker, activities in slices.items()
    }
    is_whole_run = len(inside) == len(steps)
    ticks = inside[spread(len(inside), TICKS)]
    return {
        "start": float(start),
        "end": float(end),
        "steps": [[int(steps[index]), float(ends[index])] for index in ticks],
        "workers": [
            {
                "name": worker,
                "shares": shares[worker],
                "slices": {
                    activity: np.rint(100 * each).astype(int).tolist() for activity, each in own.items()
                },
            }
            for worker, own in sorted(slices.items(), key=lambda pair: _place(pair[0]))
        ],
        "bottleneck": (is_whole_run and run.summary().get("bottleneck"))
        or (_bottleneck(run, shares) if len(inside) else None),
    }


def _bottleneck(run: RunReader, shares: dict[str, dict[str, float]]) -> dict[str, str] | None:
    """Only the summary has the controller's own share, so this never names the controller."""
    try:
        recipe = Recipe.model_validate(run.recipe())
    except ValidationError:
        return None
    return dict(zip(("name", "advice"), find_bottleneck(shares, 0.0, recipe), strict=True))


def _place(worker: str) -> tuple[bool, str, int, str]:
    """Trainers first, and engine 10 after engine 9."""
    return not worker.startswith("trainer"), worker.partition(" ")[0], len(worker), worker
