"""Compares methods by the episodes that they need to reach a target, each at its best settings.

Settings are chosen on pilot seeds, and the result is measured on other seeds. Finished runs are kept.
"""

import asyncio
import json
import zlib
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from measure import print_header, print_row

Curve = AsyncGenerator[tuple[int, float], None]
"""Trains for as long as it is read, and yields the episodes trained on so far with the score."""


@dataclass
class Comparison:
    """`train` makes a run from overrides. A run that misses the target counts as `limit` episodes."""

    folder: Path
    train: Callable[[list[str]], Curve]
    target: float
    limit: int
    pilot_seeds: Sequence[int]

    def report(self, methods: dict[str, list[str]], seeds: Sequence[int]) -> None:
        """Each method has the settings to try, each of which is overrides with spaces between them."""
        print_header("Method", "Settings", "Mean episodes in the pilot")
        chosen = {name: self._choose(name, settings) for name, settings in methods.items()}
        if not seeds:
            return
        print()
        print_header("Method", "Settings", "Episodes to the target", "Mean")
        for name, settings in chosen.items():
            for setting in settings:
                counts = [self._episodes(setting, seed, self.limit) for seed in seeds]
                print_row(name, setting, *describe(counts, self.limit))

    def _choose(self, name: str, settings: list[str]) -> list[str]:
        """All that tie for the best. One is stopped once it is behind, so list the likeliest first."""
        totals = {}
        best = self.limit * len(self.pilot_seeds)
        for setting in settings:
            total = self._pilot_total(setting, best)
            print_row(name, setting, f"{total / len(self.pilot_seeds):.0f}" if total else "stopped")
            totals[setting] = total
            best = total or best
        return [setting for setting in settings if totals[setting] == best]

    def _pilot_total(self, setting: str, allowed: int) -> int | None:
        """The episodes over all pilot seeds, or None if they are more than allowed."""
        total = 0
        for seed in self.pilot_seeds:
            total += self._episodes(setting, seed, min(self.limit, allowed - total)) or self.limit
            if total > allowed:
                return None
        return total

    def _episodes(self, setting: str, seed: int, limit: int) -> int | None:
        overrides = [*setting.split(), f"run.seed={seed}"]
        file = self.folder / f"{zlib.crc32(' '.join(overrides).encode()):08x}.json"
        curve = json.loads(file.read_text())["curve"] if file.exists() else []
        if not any(self._is_end(episodes, score, limit) for episodes, score in curve):
            curve = asyncio.run(self._run(overrides, limit))
            self.folder.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps({"overrides": overrides, "curve": curve}))
        reached = (episodes for episodes, score in curve if score >= self.target and episodes <= limit)
        return next(reached, None)

    async def _run(self, overrides: list[str], limit: int) -> list[tuple[int, float]]:
        curve = []
        async with aclosing(self.train(overrides)) as run:
            async for episodes, score in run:
                curve.append((episodes, score))
                if self._is_end(episodes, score, limit):
                    break
        return curve

    def _is_end(self, episodes: int, score: float, limit: int) -> bool:
        return score >= self.target or episodes >= limit


def describe(counts: Sequence[int | None], limit: int) -> tuple[str, str]:
    """Each seed's episodes, and their mean. None is a run that missed the target."""
    cells = ", ".join(str(count or f"over {limit}") for count in counts)
    mean = f"{fmean(count or limit for count in counts):.0f}"
    return cells, mean if all(counts) else f"over {mean}"
