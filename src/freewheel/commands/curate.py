"""`freewheel curate`: a pass@k sweep that keeps the tasks which a frozen model solves only sometimes."""

import hashlib
import itertools
import json
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from freewheel.commands.frozen_model import FrozenModel, frozen_model
from freewheel.config.recipe import Recipe
from freewheel.config.sections.rollout import PlaySettings
from freewheel.controller.eval_episodes import replay_failed
from freewheel.engines.router import Router
from freewheel.errors import InputError, RunError, suggest
from freewheel.model.folder import content_hash, fingerprint
from freewheel.monitoring.progress import Progress
from freewheel.records import FINAL_PART, Episode, Task
from freewheel.rewards.solved import Parts, SolvedRule, SolvedUnclear, parts_of
from freewheel.rollout.runner import PromptTooLong, RolloutRunner
from freewheel.runtime.concurrency import run_concurrently
from freewheel.runtime.interrupts import run_interruptibly
from freewheel.store.files import (
    LOCK_FILE,
    append_lines,
    drop_torn_line,
    locked,
    read_lines,
    write_json,
    write_lines,
)
from freewheel.store.format import FORMAT, check_format

PACKAGE = Path(__file__).parents[1]
BY_CONTENT = "by_content"
"""In a header whose model and reward are hashed by what they hold, and not by where they are."""
GIVE_UP_AFTER = 32
"""Tasks in a row that can't be scored."""


@dataclass(frozen=True)
class Selection:
    samples: int
    fewest: int
    most: int
    val_share: float
    enough: int | None
    """Stop once so many tasks are kept."""

    def keeps(self, passes: int) -> bool:
        return self.fewest <= passes <= self.most

    def split_of(self, task: Task) -> str:
        """By the id alone, so that a task never changes sides when others come or go."""
        place = int.from_bytes(hashlib.sha256(task.id.encode()).digest()[:8]) / 2**64
        return "val" if place < self.val_share else "train"


@dataclass
class Curated:
    tasks: int
    model: Path
    by_passes: Counter[int] = field(default_factory=Counter)
    kept: dict[str, int] = field(default_factory=dict)
    unscored: Counter[str] = field(default_factory=Counter)
    """Why tasks have no result."""


def curate(recipe: Recipe, out: Path, source: str | None, selection: Selection) -> Curated:
    names = [each.name for each in recipe.source]
    if source is None and len(names) > 1:
        raise InputError(f"The recipe has several sources. Name one with --source: {', '.join(names)}.")
    if source is not None and source not in names:
        raise InputError(f"--source: no source is named '{source}'. {suggest(source, names)}")
    if not selection.fewest <= selection.most <= selection.samples:
        raise InputError("--min must be at most --max, and --max at most --samples.")
    sweep = _Sweep(out, selection)
    if (
        out.exists()
        and not sweep.header.exists()
        and (not out.is_dir() or {*out.iterdir()} - {out / LOCK_FILE})
    ):
        raise InputError(f"{out} is already in use and won't be overwritten. Choose another folder.")
    try:
        return run_interruptibly(sweep.run(recipe, names.index(source) if source else 0))
    except OSError as error:
        raise RunError(
            f"{out} can't be written: {error.strerror}. Once it can, run this command again."
        ) from None


class _Sweep:
    def __init__(self, out: Path, selection: Selection) -> None:
        self._out, self._selection = out, selection
        self.header, self._results = out / "sweep.json", out / "sweep.jsonl"
        self._passes: dict[str, int] = {}
        self._parts: dict[str, list[Parts]] = {}
        self._rule: SolvedRule
        self._kept = self._unscored_in_a_row = 0
        self._unscored: Counter[str] = Counter()

    async def run(self, recipe: Recipe, source: int) -> Curated:
        async with AsyncExitStack() as cleanup:
            frozen = await frozen_model(recipe, [(recipe.source[source], recipe.rollout)], cleanup)
            (runner,) = frozen.runners
            cleanup.enter_context(locked(self._out))
            sampling = recipe.rollout.model_dump(include={"temperature", "top_p", "top_k"})
            limits = runner.task_source.settings.model_dump(
                include={
                    "max_turns",
                    "max_turn_tokens",
                    "max_episode_tokens",
                    "keep_tool_results",
                    "tool_schemas",
                }
            )
            conditions = {
                "model": content_hash(frozen.model.folder),
                "reward": runner.task_source.reward_version,
            }
            self._open(conditions | sampling | limits | {"samples": self._selection.samples}, frozen)
            self._read_results(runner.task_source.settings)
            tasks = list({task.id: task for task in runner.task_source.tasks}.values())
            self._kept = sum(
                self._selection.keeps(self._passes[each.id]) for each in tasks if each.id in self._passes
            )
            left = [(number, task) for number, task in enumerate(tasks) if task.id not in self._passes]
            if len(left) < len(tasks):
                frozen.progress.say(
                    f"Going on with the sweep in {self._out}: {len(tasks) - len(left)} tasks are done."
                )
            queue = itertools.takewhile(
                lambda _: self._kept < (self._selection.enough or len(tasks) + 1), left
            )
            lanes = max(1, frozen.concurrency // self._selection.samples)

            async def play_some() -> None:
                for number, task in queue:
                    await self._play(task, number, runner, frozen.router)
                    self._show(frozen.progress, len(tasks))

            await frozen.serve(run_concurrently(*(play_some() for _ in range(lanes))))
            self._rule.check_name()
            self._count_passes()
            return self._write(tasks, frozen.model.folder)

    def _open(self, conditions: dict[str, Any], frozen: FrozenModel) -> None:
        if not self.header.exists():
            write_json(self.header, {"format": FORMAT, BY_CONTENT: True} | conditions)
        earlier = self._read_header()
        if BY_CONTENT not in earlier:
            earlier = self._upgraded(earlier, conditions, frozen)
        if changed := [key for key, value in conditions.items() if earlier.get(key) != value]:
            raise InputError(f"{self._out} holds a sweep with another {changed[0]}. Choose another folder.")
        write_json(self.header, earlier)
        drop_torn_line(self._results)

    def _read_header(self) -> dict[str, Any]:
        try:
            header = dict(json.loads(self.header.read_bytes()))
            check_format(header["format"], self.header)
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.header} is damaged. Choose another folder.") from None
        return header

    def _upgraded(self, header: dict[str, Any], now: dict[str, Any], frozen: FrozenModel) -> dict[str, Any]:
        """The first release hashed paths, times and its own code, which a move or an upgrade alters."""
        task_source = frozen.runners[0].task_source
        then = {"model": fingerprint(frozen.model.folder), "reward": task_source.version_at({})}
        is_built_in = any(Path(file).is_relative_to(PACKAGE) for file in task_source.host.sources)
        may_differ = {"model": True, "reward": is_built_in or then["reward"] != now["reward"]}
        upgraded = header | {BY_CONTENT: True}
        for key, value in then.items():
            if header.get(key) != value and may_differ[key]:
                frozen.progress.say(
                    f"An earlier release began {self._out}, and its {key} can't be compared with today's. "
                    "It is taken to be the same. If it isn't, choose another folder."
                )
            if header.get(key) == value or may_differ[key]:
                upgraded[key] = now[key]
        return upgraded

    def _read_results(self, settings: PlaySettings) -> None:
        rows = {row["task_id"]: row for row in read_lines(self._results)}
        self._parts = {task: row["parts"] for task, row in rows.items() if "parts" in row}
        self._rule = SolvedRule(settings)
        self._count_passes()
        totals = {task: row["rewards"] for task, row in rows.items() if "parts" not in row}
        self._passes |= _passes_by_totals(totals, settings)

    def _count_passes(self) -> None:
        """Anew, since a later task's rewards can show that another part decides."""
        self._rule.judge(itertools.chain.from_iterable(self._parts.values()))
        self._passes |= {task: sum(self._rule.judge(parts)) for task, parts in self._parts.items()}

    async def _play(self, task: Task, number: int, runner: RolloutRunner, router: Router) -> None:
        samples = self._selection.samples
        episodes = [
            Episode(task, number * samples + each, runner.task_source.settings.name, number)
            for each in range(samples)
        ]
        try:
            await run_concurrently(*(runner.play(episode, router) for episode in episodes))
        except PromptTooLong as error:
            self._unscored[str(error)] += 1
            return
        episodes = await replay_failed(episodes, runner, router, samples)
        # A limit that only some samples exceed is their own doing, and a miss. Other failures are no miss.
        some_work = any(not episode.error for episode in episodes)
        failed = [each for each in episodes if each.has_failed and not (each.exceeded and some_work)]
        if failed:
            error_text = str(failed[0].error)
            self._unscored[error_text] += 1
            self._unscored_in_a_row += 1
            if self._unscored_in_a_row >= GIVE_UP_AFTER:
                raise RunError(f"{GIVE_UP_AFTER} tasks in a row failed. The last, {task.id}: {error_text}")
            return
        rewards = [episode.reward for episode in episodes]
        self._parts[task.id] = [*map(parts_of, episodes)]
        append_lines(self._results, [{"task_id": task.id, "rewards": rewards, "parts": self._parts[task.id]}])
        self._passes[task.id] = sum(self._rule.judge(self._parts[task.id]))
        self._kept += self._selection.keeps(self._passes[task.id])
        self._unscored_in_a_row = 0

    def _show(self, progress: Progress, total: int) -> None:
        progress.on_count(
            f"{len(self._passes)}/{total} tasks swept, {self._kept} kept", len(self._passes), total
        )

    def _write(self, tasks: list[Task], model: Path) -> Curated:
        swept = [task for task in tasks if task.id in self._passes]
        kept = [task for task in swept if self._selection.keeps(self._passes[task.id])][
            : self._selection.enough
        ]
        result = Curated(
            len(tasks), model, Counter(self._passes[task.id] for task in swept), {}, self._unscored
        )
        for split in ("train", "val"):
            rows = [dict(task) for task in kept if self._selection.split_of(task) == split]
            write_lines(self._out / f"{split}.jsonl", rows)
            result.kept[split] = len(rows)
        return result


def _passes_by_totals(totals: dict[str, list[float]], settings: PlaySettings) -> dict[str, int]:
    """Older sweeps hold no parts. Where their totals can't say what was solved, tasks are played again."""
    if settings.reward.solved not in (None, FINAL_PART):
        return {}
    rule = SolvedRule(settings)
    try:
        return {task: sum(rule.judge({FINAL_PART: each} for each in row)) for task, row in totals.items()}
    except SolvedUnclear:
        return {}
