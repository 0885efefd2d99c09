"""Totals for each tool, and what each source has left unused."""

from typing import Any

import numpy as np

from freewheel.dashboard.curves import Metrics, Numbers
from freewheel.dashboard.run_reader import RunReader
from freewheel.envs.tool_labels import OTHERS

LISTED = 200
COUNTS = ("calls", "errors", "faults", "retries")


def tool_usage(run: RunReader, first: int, last: int) -> dict[str, Any]:
    with run.refreshed():
        keys = [key for key in run.metrics.keys if key.startswith("tools/") and key.endswith("/calls")]
        names = [key.removeprefix("tools/").removesuffix("/calls") for key in keys]
        tools = [_totals(run.metrics, name, first, last) for name in names]
    sources = [_resources(name, counts) for name, counts in run.usage().items() if isinstance(counts, dict)]
    tools.sort(key=lambda tool: -tool["calls"])
    return {"tools": tools, "sources": run.secrets().hide_in(sources)}


def _totals(metrics: Metrics, tool: str, first: int, last: int) -> dict[str, Any]:
    def column(name: str) -> tuple[Numbers, Numbers]:
        return metrics.column(f"tools/{tool}/{name}", first, last)

    def mean(name: str, weighted_by: str | None = None, *, inverted: bool = False) -> float | None:
        steps, values = column(name)
        weights = np.ones_like(values)
        if weighted_by:
            weight_steps, weight_values = column(weighted_by)
            if len(weight_steps):
                weights = np.interp(steps, weight_steps, weight_values)
        weights = 1 - weights if inverted else weights
        return float(np.average(values, weights=weights)) if weights.sum() else None

    steps, calls = metrics.column(f"tools/{tool}/calls")
    return {name: int(column(name)[1].sum()) for name in COUNTS} | {
        "name": tool,
        "is_pool": tool == OTHERS,
        "last_called": int(steps[calls > 0].max()) if calls.any() else None,
        "episode_share": mean("episode_share"),
        "seconds_p50": mean("seconds_p50", "calls"),
        "seconds_p99": max(column("seconds_p99")[1].tolist(), default=None),
        "reward_with": mean("reward_with", "episode_share"),
        "reward_without": mean("reward_without", "episode_share", inverted=True),
    }


def _resources(source: str, counts: dict[str, Any]) -> dict[str, Any]:
    touches = counts.get("resources", {})
    untouched = [name for name, count in touches.items() if not count]
    return {
        "name": source,
        "tools": counts.get("tools", {}),
        "added_tools": counts.get("added_tools", []),
        "resources": len(touches),
        "untouched_count": len(untouched),
        "untouched": untouched[:LISTED],
        "touched": [[name, count] for name, count in touches.items() if count][:LISTED],
    }
