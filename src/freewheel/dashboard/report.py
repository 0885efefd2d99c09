"""Saves the page as one file, with the data that it needs and a sample of the episodes."""

import json
import shlex
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from freewheel.dashboard.comparison import episodes_to_report
from freewheel.dashboard.episodes import NoSuchEpisode, evenly_spaced, summarize
from freewheel.dashboard.page import as_json_text, build_page
from freewheel.dashboard.routes import run_query
from freewheel.dashboard.run_reader import RunReader
from freewheel.errors import InputError
from freewheel.store.episodes import tree_of

STEPS_SAMPLED = 16
EPISODE_BYTES = 6_000_000
TIMELINE_STEPS = 20
"""Must equal `RECENT_STEPS` in web/views/devices.js."""
SIGNATURE = '<meta name="generator" content="Freewheel">'


def save_report(runs: Sequence[RunReader], out: Path) -> list[str]:
    """Returns what is wrong with the runs' files. The report says so too."""
    try:
        if out.is_file() and SIGNATURE not in out.read_text(errors="replace"):
            raise InputError(
                f"--html: {out} exists and is not a report, so it won't be overwritten. Choose another."
            )
        comparison = run_query(runs, "comparison", {})
        saved = [
            _RunSampler(run, EPISODE_BYTES // len(runs)).save(episodes_to_report(comparison, index))
            for index, run in enumerate(runs)
        ]
        report = {"time": time.time(), "runs": saved, "comparison": comparison}
        out.write_text(build_page(report), encoding="utf-8")
    except OSError as error:
        raise InputError(f"--html: {out} can't be written: {error.strerror}.") from None
    return [f"{part['run']['name']}: {fault}" for part in saved for fault in part["run"]["faults"]]


class _RunSampler:
    """Collects one run's part of a report, through the same queries that the live page makes."""

    def __init__(self, run: RunReader, max_bytes: int) -> None:
        self._run = run
        self._bytes_left = max_bytes
        self._about = self._query("run")
        self._episodes: dict[tuple[bool, int], dict[str, Any]] = {}
        self._tasks: dict[tuple[str, str, str], dict[str, Any]] = {}
        self._first_error = ""

    def save(self, compared: Iterable[int]) -> dict[str, Any]:
        about = self._about
        sources = {name: {"source": name} if name else {} for name in ("", *self._names("source"))}
        recent = max(0, about["step"] - TIMELINE_STEPS + 1)
        keys = json.dumps([*about["latest"]])
        saved = {
            "run": self._without_folder(about),
            "curves": {first: self._query("curves", keys=keys, first=first) for first in (0, recent)},
            "tools": self._query("tools"),
            "devices": {first: self._query("devices", first=first) for first in (0, recent)},
            "map": {name: self._query("map", **filters) for name, filters in sources.items()},
            "audits": {},
            "counts": {},
        }
        with self._noting_errors():
            saved["audits"] = {name: self._query("audits", **filters) for name, filters in sources.items()}
            saved["counts"] = {
                name: self._query("count", evaluation=name) for name in ("", *self._names("eval"))
            }
            for evaluated, number in self._episodes_to_keep():
                self._keep_group(evaluated, number)
            for number in compared:
                self._keep_group(True, number)
        faults = saved["run"]["faults"]
        if self._first_error and self._first_error not in faults:
            faults.append(f"The report leaves out episodes that can't be read. {self._first_error}")
        return saved | {"episodes": [*self._episodes.values()], "tasks": [*self._tasks.values()]}

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        """A damaged file must not keep the rest out of the report."""
        try:
            yield
        except InputError as error:
            self._first_error = self._first_error or self._run.without_folder(str(error))

    def _without_folder(self, about: dict[str, Any]) -> dict[str, Any]:
        """Its commands name the run's folder, which whoever reads a report doesn't have."""
        export = about["export"]
        if export and export["command"]:
            command = export["command"].replace(shlex.quote(str(self._run.folder.path)), "RUN", 1)
            export = export | {"command": command}
        return about | {"export": export, "resume": "freewheel resume RUN"}

    def _episodes_to_keep(self) -> Iterator[tuple[bool, int]]:
        """For each episode, whether it is an evaluation's, and its id. The most useful come first."""
        for alert in self._about["alerts"]:
            for example in alert.get("examples", ()):
                yield alert.get("alarm") == "greedy_gap", example["id"]
        steps = [index + 1 for index in evenly_spaced(self._about["step"], STEPS_SAMPLED)]
        searches: list[dict[str, Any]] = [{"first": step, "last": step} for step in steps[-1:] + steps[:1]]
        for name in self._names("eval"):
            searches += [{"evaluation": name, "order": "newest"}, {"evaluation": name, "order": "oldest"}]
        searches += [{"source": name} for name in self._names("source")]
        searches += [{"state": "failed"}, {"order": "overpaid"}]
        searches += [{"calls": problem} for problem in ("error", "invalid")]
        searches += [{"first": step, "last": step, "order": "lowest"} for step in steps[1:-1]]
        for search in searches:
            count = 4 if "evaluation" in search else 1
            found = []
            with self._noting_errors():
                found = self._query("episodes", **search)["episodes"]
            for episode in found[:count]:
                yield bool(episode["evaluation"]), episode["id"]

    def _keep_group(self, evaluated: bool, number: int) -> None:
        if self._bytes_left <= 0 or (evaluated, number) in self._episodes:
            return
        with self._noting_errors(), suppress(NoSuchEpisode):  # retention may have deleted an alert's examples
            members = [episode["id"] for episode in self._query("group", id=number, evaluated=evaluated)]
            for member in sorted(members, key=lambda member: member != number):
                if self._bytes_left <= 0:
                    break
                details = self._query("episode", id=member, evaluated=evaluated)
                for episode in tree_of(details):
                    episode.pop("traceback", None)  # it quotes the user's source code, and a report is shared
                tokens = self._query("tokens", id=member, evaluated=evaluated)
                saved = {"summary": summarize(details), "details": details, "tokens": tokens}
                self._episodes[evaluated, member] = saved
                self._bytes_left -= len(as_json_text(saved))
                self._keep_task(details["evaluation"], details["source"], details["task_id"])

    def _keep_task(self, evaluation: str, source: str, task: str) -> None:
        """Its whole history, since the sample's episodes would give other means than the run's."""
        if (evaluation, source, task) not in self._tasks:
            filters = {"evaluation": evaluation, "source": source, "task": task}
            saved = filters | self._query("task", **filters)
            self._tasks[evaluation, source, task] = saved
            self._bytes_left -= len(as_json_text(saved))

    def _names(self, section: str) -> list[str]:
        settings = self._about["settings"].items()
        return [name for key, name in settings if key == f"{section}.{name}.name"]

    def _query(self, name: str, **parameters: Any) -> Any:
        return run_query([self._run], name, parameters)
