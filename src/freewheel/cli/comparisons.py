"""Which evaluations `freewheel compare` takes, and how it prints the result."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from freewheel.commands.compare.prompts import PromptCheck
from freewheel.commands.compare.run import ChangedTask, Comparison, Difference, compare
from freewheel.commands.compare.sides import Side, evaluated_steps
from freewheel.dashboard.run_reader import RunReader
from freewheel.errors import InputError, suggest
from freewheel.monitoring.stored_health import choose_checkpoint
from freewheel.store.folder import RunFolder
from freewheel.terminal import printable

SHOWN_TASKS = 10
HEADINGS = ("", "tasks", "A", "B", "won", "lost", "B - A", "95% interval", "calls a tool")


@dataclass(frozen=True)
class _Named:
    """What an argument such as `runs/shop@20` names."""

    reader: RunReader
    steps: dict[str, list[int]]
    step: int | None

    @classmethod
    def parse(cls, text: str) -> "_Named":
        name, _, step = text.rpartition("@")
        has_step = bool(name) and step.isdecimal() and not os.path.exists(text)
        path = Path(name if has_step else text)
        RunFolder.existing(path, or_evaluation=True)
        reader = RunReader(RunFolder(path.resolve()), str(path))
        steps = evaluated_steps(reader)
        if not steps:
            raise InputError(f"{path} has no evaluated episodes yet.")
        return cls(reader, steps, int(step) if has_step else None)

    def side(self, evaluation: str) -> Side:
        step = self._default_step(self.steps[evaluation]) if self.step is None else self.step
        return Side(self.reader, evaluation, step)

    def _default_step(self, evaluated: list[int]) -> int:
        """The step that `eval` and `export` take, so that an export is compared with its own scores."""
        with suppress(InputError):  # it has no checkpoint, or no healthy one
            step = choose_checkpoint(self.reader.folder).step
            if step in evaluated:
                return step
        return evaluated[-1]


def compare_named(
    first: str, second: str | None, names: Sequence[str], columns: Sequence[str] | None
) -> list[Comparison]:
    """One for each evaluation that both have. With no `second`, a run's first and last steps."""
    a = _Named.parse(first)
    b = _Named.parse(second) if second else a
    common = [name for name in a.steps if name in b.steps]
    if not common:
        raise InputError(
            f"They have no evaluation in common: {', '.join(a.steps)} against {', '.join(b.steps)}."
        )
    for name in names:
        if name not in common:
            raise InputError(f"--eval: they don't both have an evaluation '{name}'. {suggest(name, common)}")
    if not (second or names):  # an evaluation that was added late may have only one step
        common = [name for name in common if len(a.steps[name]) > 1] or common
    comparisons = []
    for name in names or common:
        if second:
            comparisons.append(compare(a.side(name), b.side(name), columns))
            continue
        steps = a.steps[name]
        if len(steps) < 2 or a.step is not None:
            raise InputError(f"{first} is only one side. Name another evaluation, or a step as RUN@STEP.")
        comparisons.append(compare(Side(a.reader, name, steps[0]), Side(a.reader, name, steps[-1]), columns))
    return comparisons


def format_comparison(comparison: Comparison) -> str:
    lines = [f"{comparison.evaluation}: A is {comparison.a}, and B is {comparison.b}", ""]
    rows: list[tuple[str, ...]] = [HEADINGS, _row("all", comparison.overall)]
    for column, parts in comparison.by.items():
        rows += [_row(_one_line(f"{column} {value}"), part) for value, part in parts.items()]
    if not (comparison.overall.a_calls_a_tool or comparison.overall.b_calls_a_tool):
        rows = [row[:-1] for row in rows]
    lines += [*_table(rows), "", comparison.verdict, *comparison.notes]
    lines += _changed_tasks("Won", comparison.won)
    lines += _changed_tasks("Lost", comparison.lost)
    if comparison.prompts:
        lines += _prompts(comparison.prompts)
    return printable("\n".join(lines))


def _row(label: str, part: Difference) -> tuple[str, ...]:
    means = (f"{part.a:.3f}", f"{part.b:.3f}")
    change = (f"{part.difference:+.3f}", f"{part.low:+.3f} to {part.high:+.3f}")
    calls = f"{part.a_calls_a_tool:.2f} to {part.b_calls_a_tool:.2f}"
    return (label, str(part.tasks), *means, str(part.won), str(part.lost), *change, calls)


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for label, *cells in rows:
        yield "  ".join([label.ljust(label_width), *map(str.rjust, cells, widths)])


def _changed_tasks(title: str, tasks: Sequence[ChangedTask]) -> Iterator[str]:
    if tasks:
        yield f"\n{title}:"
    for task in tasks[:SHOWN_TASKS]:
        episodes = f"episodes {task.a_episode} and {task.b_episode}"
        yield f"  {_one_line(task.task)}  {task.a:.3g} to {task.b:.3g}  ({episodes})"
    if len(tasks) > SHOWN_TASKS:
        yield f"  and {len(tasks) - SHOWN_TASKS} more, which --json lists"


def _prompts(check: PromptCheck) -> Iterator[str]:
    yield (
        f"\n{check.same_prompts} of {check.prompts} prompts have the same tokens on both sides, and so do "
        f"{check.same_episodes} of {check.episodes} whole episodes."
    )
    found = check.first_difference
    if found:
        place = f"task {_one_line(found.task)}, turn {found.turn}, at token {found.position}"
        yield f"They first differ in {place}:"
        yield f"  after  {json.dumps(found.before, ensure_ascii=False)}"
        for side, text, token in (("A", found.a, found.a_token), ("B", found.b, found.b_token)):
            which = "its prompt ends" if token is None else f"token id {token}"
            yield f"  {side} has  {json.dumps(text, ensure_ascii=False)} ({which})"


def _one_line(text: str) -> str:
    return " ".join(text.split())
