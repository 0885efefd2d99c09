"""Saves the page as one file, with the answers that it needs and a sample of the episodes."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from freewheel.dashboard.episodes import in_brief, spread
from freewheel.dashboard.page import as_json_text, build_page
from freewheel.dashboard.routes import answer
from freewheel.dashboard.run_reader import RunReader
from freewheel.errors import InputError

STEPS_SAMPLED, EPISODE_BYTES = 16, 6_000_000
TIMELINE_STEPS = 20
"""As `RECENT_STEPS` in web/devices.js."""
SIGNATURE = '<meta name="generator" content="Freewheel">'


def save_report(runs: Sequence[RunReader], out: Path) -> None:
    try:
        if out.is_file() and SIGNATURE not in out.read_text(errors="replace"):
            raise InputError(
                f"--html: {out} exists and is no report, so it won't be overwritten. Choose another."
            )
        saved = [_Saver(run, EPISODE_BYTES // len(runs)).save() for run in runs]
        out.write_text(build_page({"time": time.time(), "runs": saved}), encoding="utf-8")
    except OSError as error:
        raise InputError(f"--html: {out} can't be written: {error.strerror}.") from None


class _Saver:
    def __init__(self, run: RunReader, room: int) -> None:
        self._run, self._room = run, room
        self._about = self._ask("run")
        self._episodes: dict[tuple[bool, int], dict[str, Any]] = {}

    def save(self) -> dict[str, Any]:
        about = self._about
        sources = {name: {"source": name} if name else {} for name in ("", *self._names("source"))}
        recent = max(0, about["step"] - TIMELINE_STEPS + 1)
        keys = json.dumps([*about["latest"]])
        saved = {
            "run": about,
            "curves": {first: self._ask("curves", keys=keys, first=first) for first in (0, recent)},
            "tools": self._ask("tools"),
            "devices": {first: self._ask("devices", first=first) for first in (0, recent)},
            "map": {name: self._ask("map", **chosen) for name, chosen in sources.items()},
            "audits": {},
        }
        with suppress(InputError):  # the run's faults say what is wrong with its database
            saved["audits"] = {name: self._ask("audits", **chosen) for name, chosen in sources.items()}
            for evaluated, number in self._worth_keeping():
                self._keep_group(evaluated, number)
        return saved | {"episodes": [*self._episodes.values()]}

    def _worth_keeping(self) -> Iterator[tuple[bool, int]]:
        """The most telling come first, since room may run out."""
        for alert in self._about["alerts"]:
            yield from (
                (alert.get("alarm") == "greedy_gap", each["id"]) for each in alert.get("examples", ())
            )
        steps = [index + 1 for index in spread(self._about["step"], STEPS_SAMPLED)]
        picks: list[dict[str, Any]] = [{"first": step, "last": step} for step in steps[-1:] + steps[:1]]
        picks += [
            {"evaluation": name, "order": end} for name in self._names("eval") for end in ("newest", "oldest")
        ]
        picks += [{"source": name} for name in self._names("source")]
        picks += [{"state": "failed"}, {"order": "overpaid"}]
        picks += [{"first": step, "last": step, "order": "lowest"} for step in steps[1:-1]]
        for pick in picks:
            for each in self._ask("episodes", **pick)["episodes"][: 4 if "evaluation" in pick else 1]:
                yield bool(each["evaluation"]), each["id"]

    def _keep_group(self, evaluated: bool, number: int) -> None:
        if self._room <= 0 or (evaluated, number) in self._episodes:
            return
        with suppress(InputError):  # retention may have deleted an alert's examples
            members = [each["id"] for each in self._ask("group", id=number, evaluated=evaluated)]
            for member in sorted(members, key=lambda each: each != number):
                if self._room > 0:
                    whole, tokens = (
                        self._ask(each, id=member, evaluated=evaluated) for each in ("episode", "tokens")
                    )
                    kept = self._episodes[evaluated, member] = {
                        "brief": in_brief(whole),
                        "whole": whole,
                        "tokens": tokens,
                    }
                    self._room -= len(as_json_text(kept))

    def _names(self, section: str) -> list[str]:
        settings = self._about["settings"].items()
        return [name for key, name in settings if key == f"{section}.{name}.name"]

    def _ask(self, question: str, **parameters: Any) -> Any:
        return answer([self._run], question, parameters)
