"""What the page must know of a run before it shows any view."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any

import numpy as np

from freewheel.config.sharing import shareable_event, shareable_settings
from freewheel.dashboard.curves import is_number
from freewheel.dashboard.events import Event
from freewheel.dashboard.run_reader import RunReader, run_id
from freewheel.monitoring.stored_health import export_command
from freewheel.store.episodes import DROPPED

RATE_STEPS = 20


def describe(run: RunReader) -> dict[str, Any]:
    with run.refreshed():
        metrics = run.metrics
        events = run.events
        summary = run.summary()
        status = run.status()
        is_running = status == "running"
        steps, times = metrics.column("time/elapsed")
        seconds = max([0.0, *times[-1:].tolist(), *(event["time"] for event in events.newest)])

        def shown(event: Event) -> Event:
            event = shareable_event(event, run.secrets())
            if is_running:
                return event
            return event | {"message": event["message"].replace("Training goes on", "Training went on")}

        return {
            "id": run.id,
            "name": run.name,
            "status": status,
            "evaluation": _evaluation(run),
            "error": run.secrets().hide_in(summary.get("error")),
            "step": int(steps.max(initial=0)),
            "seconds": seconds,
            **_rates(run, steps[-RATE_STEPS:].min(initial=np.inf) if is_running else 0),
            "episodes": {
                "trained": int(metrics.column("train/episodes")[1].sum()),
                **{state: int(metrics.column(f"schedule/{state}")[1].sum()) for state in DROPPED},
            },
            "best": run.best() or None,
            "peak": None if is_running else _peak(run),
            "export": None if is_running else _export(run, summary),
            "resume": shlex.join(["freewheel", "resume", str(run.folder.path)]),
            "fork": _fork(run),
            "first_step_seconds": metrics.column("time/step", 0, 1)[1].sum(),
            "warm_start": {key: run.warm_start.curve(key, 0, sys.maxsize) for key in run.warm_start.keys},
            "latest": {key: metrics.latest(key) for key in metrics.keys},
            "settings": shareable_settings(run.recipe()),
            "alerts": [*map(shown, events.open.values())],
            "marks": [*map(shown, events.marks)],
            "events": [*map(shown, events.newest)],
            "faults": run.faults(),
        }


def _evaluation(run: RunReader) -> dict[str, Any] | None:
    """What a folder of `freewheel eval` scored. None for a run."""
    header = run.evaluation()
    return {"model": header.get("model"), "names": header.get("evaluations")} if header else None


def _rates(run: RunReader, first: float) -> dict[str, Any]:
    """Over the steps from `first` on."""
    steps, seconds = run.metrics.column("time/step", first)
    rated_steps, rates = run.metrics.column("engine/tokens_per_second", first)
    weights = np.interp(rated_steps, steps, seconds) if len(steps) else seconds
    return {
        "rate_steps": len(steps),
        "step_seconds": float(seconds.mean()) if len(steps) else None,
        "tokens_per_second": float(np.average(rates, weights=weights)) if weights.sum() else None,
    }


def _peak(run: RunReader) -> dict[str, Any] | None:
    """The highest value of the metric that ranks the checkpoints, if the best checkpoint's step has less."""
    best = run.best()
    steps, values = run.metrics.column(str(best.get("metric")))
    at_best = values[steps == best.get("step")]
    if not len(at_best) or at_best.max() >= values.max():
        return None
    step = int(steps[values == values.max()][-1])
    is_kept = run.folder.checkpoints.path(step).is_dir()
    return {"step": step, "value": float(values.max()), "is_kept": is_kept}


def _export(run: RunReader, summary: dict[str, Any]) -> dict[str, str | None] | None:
    """None if the run has no checkpoint."""
    if not run.folder.checkpoints.steps():
        return None
    match summary:
        case {"export": {"step": int(step), "reason": str(reason)}}:
            return {"reason": reason, "command": export_command(run.folder, step)}
        case {"export": None}:
            return {"reason": "No checkpoint is healthy, so none is recommended.", "command": None}
    path = run.folder.path
    return {
        "reason": "This command chooses a healthy checkpoint, and says why.",
        "command": shlex.join(["freewheel", "export", str(path), f"./{path.name}-model"]),
    }


def _fork(run: RunReader) -> dict[str, Any] | None:
    match run.fork():
        case {"parent": str(parent), "step": step} if is_number(step):
            return {
                "step": step,
                "parent": Path(parent).name,
                "parent_id": run_id(Path(os.path.realpath(parent))),
            }
    return None
