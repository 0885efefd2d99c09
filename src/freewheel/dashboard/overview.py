"""What the page must know of a run before it shows any view."""

from functools import partial
from typing import Any

from freewheel.config.sharing import shareable_event, shareable_settings
from freewheel.dashboard.run_reader import RunReader
from freewheel.store.episodes import DROPPED

RATE_STEPS = 20


def describe(run: RunReader) -> dict[str, Any]:
    with run.refreshed():
        metrics = run.metrics
        events = run.events
        recipe = run.recipe()
        summary = run.summary()
        steps, times = metrics.column("time/elapsed")
        seconds = max([0.0, *times[-1:].tolist(), *(event["time"] for event in events.newest)])
        step_seconds = metrics.column("time/step")[1][-RATE_STEPS:]
        shareable = partial(shareable_event, secrets=run.secrets())
        return {
            "name": run.name,
            "status": run.status(),
            "evaluation": _evaluation(run),
            "error": run.secrets().hide_in(summary.get("error")),
            "step": int(steps.max(initial=0)),
            "seconds": seconds,
            "step_seconds": float(step_seconds.mean()) if len(step_seconds) else None,
            "episodes": {
                "trained": int(metrics.column("train/episodes")[1].sum()),
                **{state: int(metrics.column(f"schedule/{state}")[1].sum()) for state in DROPPED},
            },
            "best": run.best() or None,
            "latest": {key: metrics.latest(key) for key in metrics.keys},
            "settings": shareable_settings(recipe),
            "alerts": [*map(shareable, events.open.values())],
            "marks": [*map(shareable, events.marks)],
            "events": [*map(shareable, events.newest)],
            "faults": run.faults(),
        }


def _evaluation(run: RunReader) -> dict[str, Any] | None:
    """What a folder of `freewheel eval` scored. None for a run."""
    header = run.evaluation()
    return {"model": header.get("model"), "names": header.get("evaluations")} if header else None
