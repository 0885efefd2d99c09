"""Collects per-token readings over a step, and sums them up as metrics."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from freewheel.algorithms.diagnostics import explained_variance, kl_estimate, mismatch
from freewheel.model.ranks import Ranks
from freewheel.model.routing import Tally


class TokenMetrics:
    def __init__(self, version: int) -> None:
        self._version = version
        self._columns: dict[str, list[Tensor]] = defaultdict(list)
        self._tallies: list[Tally] = []

    def add(self, columns: dict[str, Tensor], *, first_update: bool) -> None:
        columns["first_update"] = torch.full((len(columns["logprob"]),), first_update)
        for name, column_A in columns.items():
            self._columns[name].append(column_A.detach())

    def add_routes(self, tallies: list[Tally]) -> None:
        self._tallies += tallies

    def metrics(self, ranks: Ranks) -> dict[str, float]:
        """A metric that no token speaks for is left out, never made up."""
        own = {name: torch.cat(pieces).cpu().numpy() for name, pieces in self._columns.items()}
        tables, tallies = zip(*ranks.gather((own, self._tallies)), strict=True)
        table = {
            name: np.concatenate([each[name] for each in tables if each]) for name in max(tables, key=len)
        }
        means = {
            "entropy": "entropy",
            "clipped": "clip_fraction",
            "corrected": "corrected_fraction",
            "reference_kl": "reference_kl",
            "value_loss": "value_loss",
            "value": "value_mean",
        }
        metrics = {metric: float(table[name].mean()) for name, metric in means.items() if name in table}
        if "target" in table:
            metrics["explained_variance"] = explained_variance(table["value"], table["target"])
        if "sampler" in table:
            # After the first update the weights are no longer those of any version that sampled.
            fresh_A = table["first_update"] & (table["version"] == self._version)
            older_A = table["first_update"] & ~fresh_A
            if fresh_A.any():
                metrics |= mismatch(table["logprob"][fresh_A], table["sampler"][fresh_A])
            if older_A.any():
                metrics["drift_kl"] = kl_estimate(table["logprob"][older_A], table["sampler"][older_A])
        return metrics | _expert_metrics([tally for each in tallies for tally in each])


def _expert_metrics(tallies: list[Tally]) -> dict[str, float]:
    if not tallies:
        return {}
    load_LE = torch.stack([tally.load_LE for tally in tallies]).sum(0).float()
    metrics = {
        "expert_load_max": float((load_LE / load_LE.mean(-1, keepdim=True)).max()),
        "experts_idle": float((load_LE == 0).float().mean()),
    }
    if replayed := sum(tally.replayed for tally in tallies):
        metrics["route_disagreement"] = sum(tally.disagreements for tally in tallies) / replayed
    return metrics
