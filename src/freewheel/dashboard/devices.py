"""What each worker did during some steps, and what held those steps back."""

from typing import Any

import numpy as np
from pydantic import ValidationError

from freewheel.config.recipe import Recipe
from freewheel.dashboard.curves import Numbers, is_number
from freewheel.dashboard.episodes import evenly_spaced
from freewheel.dashboard.run_reader import ENDED, RunReader
from freewheel.engines.router import env_share
from freewheel.monitoring.step_times import find_bottleneck, shares_of

SLICES = 800
TICKS = 400


def device_usage(run: RunReader, first: int, last: int) -> dict[str, Any]:
    """Only the time within training steps counts: not start-up, a resume or the last evaluation.

    The times in the result leave the rest out too.
    """
    with run.refreshed():
        steps, starts, ends = _step_periods(run, first, last)
        done = len(steps)
        bottleneck = _bottleneck(run, steps, starts, ends) if done else None
        under_way = _step_under_way(run, first, last)
        if under_way:
            starts = np.append(starts, under_way[0])
            ends = np.append(ends, under_way[1])
        if not len(starts):
            return {"workers": []}
        slices = run.timeline.shares(starts, ends, SLICES)
    shares = _mean_shares(slices)
    workers = []
    for worker in sorted(slices, key=_sort_key):
        percents = {
            name: np.rint(100 * values).astype(int).tolist() for name, values in slices[worker].items()
        }
        workers.append({"name": worker, "shares": shares[worker], "slices": percents})
    times = starts[0] + np.cumsum(ends - starts)
    return {
        "start": float(starts[0]),
        "end": float(times[-1]),
        "left_out": float(ends[-1] - times[-1]),
        "steps": [[int(steps[index]), float(times[index])] for index in evenly_spaced(done, TICKS)],
        "workers": workers,
        "bottleneck": bottleneck,
    }


def _step_periods(run: RunReader, first: int, last: int) -> tuple[Numbers, Numbers, Numbers]:
    """The steps, their starts and their ends. Those that a fork inherited, or are pruned, have no spans."""
    steps, ends = run.metrics.column("time/elapsed", first, last)
    timed_steps, durations = run.metrics.column("time/step", first, last)
    steps, with_end, with_duration = np.intersect1d(steps, timed_steps, return_indices=True)
    ends = ends[with_end]
    first_span, last_span = run.timeline.extent
    starts = np.maximum(ends - durations[with_duration], np.concatenate([[0], ends])[:-1]).clip(first_span)
    kept = (starts < ends) & (starts < last_span)
    return steps[kept], starts[kept], ends[kept]


def _step_under_way(run: RunReader, first: int, last: int) -> tuple[float, float] | None:
    steps, ends = run.metrics.column("time/elapsed")
    step = steps.max(initial=0) + 1
    final_step = run.recipe().get("run", {}).get("steps", last)
    if run.status() in ENDED or not first <= step <= min(last, final_step):
        return None
    first_span, last_span = run.timeline.extent
    start = max(first_span, ends.max(initial=0))
    # After a resume, nothing records when the step began until it is done.
    is_resumed = any(
        mark["kind"] in ("resumed", "stall") and mark["step"] >= step - 1 for mark in run.events.marks
    )
    return (start, last_span) if start < last_span and not is_resumed else None


def _mean_shares(slices: dict[str, dict[str, Numbers]]) -> dict[str, dict[str, float]]:
    return {
        worker: shares_of({name: float(values.mean()) for name, values in activities.items()})
        for worker, activities in slices.items()
    }


def _bottleneck(run: RunReader, steps: Numbers, starts: Numbers, ends: Numbers) -> dict[str, str] | None:
    try:
        recipe = Recipe.model_validate(run.recipe())
    except ValidationError:
        return None
    shares = _mean_shares(run.timeline.shares(starts, ends, 1))
    episodes, requests = (
        float(run.metrics.column(key, steps[0], steps[-1])[1].sum())
        for key in ("time/episodes", "time/requests")
    )
    name, advice = find_bottleneck(
        shares, _controller_share(run, steps), recipe, env_share(episodes, requests)
    )
    return {"name": name, "advice": advice}


def _controller_share(run: RunReader, steps: Numbers) -> float:
    """Only the summary has it, and only for all the steps since the last resume together."""
    summary = run.summary()
    resumed_at = max(
        (mark["step"] for mark in run.events.marks if mark["kind"] in ("resumed", "forked")), default=0
    )
    match summary:
        case {"workers": {"controller": {"busy": share}}} if is_number(share):
            return float(share) if (steps[0], steps[-1]) == (resumed_at + 1, summary.get("steps")) else 0.0
    return 0.0


def _sort_key(worker: str) -> tuple[bool, str, int, str]:
    """Trainers first, and engine 10 after engine 9."""
    return not worker.startswith("trainer"), worker.partition(" ")[0], len(worker), worker
