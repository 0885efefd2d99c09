"""The commands that show a run: `episodes`, `tasks` and `dashboard`."""

import json
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from freewheel.cli.subcommands.arguments import RunArgument
from freewheel.errors import InputError, suggest

SHOWN_EPISODES = 5


class State(StrEnum):
    """The values that `episodes --state` accepts."""

    trained = "trained"
    stale = "stale"
    filtered = "filtered"
    failed = "failed"
    unused = "unused"
    waiting = "waiting"


def episodes(
    run: RunArgument,
    jsonl: Annotated[
        bool, typer.Option("--jsonl", help="Print a JSON row per episode, with its tokens.")
    ] = False,
    raw: Annotated[
        bool, typer.Option("--raw", help="Like --jsonl, but secrets in the text are not hidden.")
    ] = False,
    step: Annotated[
        int | None, typer.Option(help="Only episodes trained on or evaluated at this step.")
    ] = None,
    source: Annotated[str | None, typer.Option(help="Only this source.")] = None,
    state: Annotated[State | None, typer.Option(help="Only episodes in this state.")] = None,
    evaluation: Annotated[str, typer.Option("--eval", help="Show this evaluation's episodes instead.")] = "",
    episode: Annotated[int | None, typer.Option("--id", help="Only the episode with this id.")] = None,
    last: Annotated[
        int | None,
        typer.Option(min=1, help=f"Only the last N. Default: {SHOWN_EPISODES}, or all with --jsonl."),
    ] = None,
) -> None:
    """Print a run's episodes."""
    from freewheel.cli.transcripts import print_episodes, print_episodes_as_json
    from freewheel.store.episodes import EpisodeReader
    from freewheel.store.folder import RunFolder

    folder = RunFolder.existing(run)
    with closing(EpisodeReader(folder.episodes)) as reader:
        if evaluation:
            _check_name(run, "an evaluation", evaluation, reader.names("evaluation"))
        if source:
            _check_name(run, "a source", source, reader.names("source"))
        jsonl = jsonl or raw
        last = last or (None if jsonl else SHOWN_EPISODES)
        rows = reader.rows(
            evaluation=evaluation,
            step=step,
            source=source,
            state=state,
            id=episode,
            last=last,
            raw=raw,
            secrets=() if raw else _secrets_of_run(folder.recipe),
        )
        if jsonl:
            print_episodes_as_json(rows)
        else:
            print_episodes(rows)


def tasks(
    run: RunArgument,
    source: Annotated[str | None, typer.Option(help="Only this source.")] = None,
    jsonl: Annotated[bool, typer.Option("--jsonl", help="Print a JSON row per task.")] = False,
) -> None:
    """Print each task's pass rate, and the step at which it was first solved."""
    from freewheel.cli.task_lists import format_task
    from freewheel.store.episodes import EpisodeReader
    from freewheel.store.folder import RunFolder

    with closing(EpisodeReader(RunFolder.existing(run).episodes)) as reader:
        if source:
            _check_name(run, "a source", source, reader.names("source"))
        for row in reader.tasks(source):
            print(json.dumps(row) if jsonl else format_task(row))


def dashboard(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, running or not.")],
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="Default: 8642, or a free one.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on. There is no password.")] = "127.0.0.1",
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a report to share, and exit.")
    ] = None,
) -> None:
    """Show runs in a browser: curves, episodes, tools, rewards and devices."""
    from freewheel.dashboard.report import save_report
    from freewheel.dashboard.run_reader import watch
    from freewheel.dashboard.server import serve

    if html is None:
        serve(watch(runs), host, port)
    else:
        save_report(watch(runs), html)
        print(f"Wrote {html}. It holds the settings that are safe to share, and a sample of the episodes.")


def _check_name(run: Path, kind: str, name: str, names: list[str]) -> None:
    if name not in names:
        raise InputError(f"{run} has no episodes of {kind} '{name}'. {suggest(name, names)}")


def _secrets_of_run(recipe: Path) -> set[str]:
    from freewheel.config.sharing import secrets_of
    from freewheel.config.stored import parse_stored

    try:
        return secrets_of(parse_stored(recipe.read_text(encoding="utf-8")) if recipe.exists() else {})
    except (OSError, ValueError) as error:
        raise InputError(
            f"{recipe} can't be read, so its secrets can't be hidden: {error}. Fix it, or add --raw."
        ) from None
