"""The commands that show a run: `tasks` and `dashboard`."""

import json
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from freewheel.cli.subcommands.arguments import RunArgument
from freewheel.cli.subcommands.episodes import check_name
from freewheel.terminal import printable


def tasks(
    run: RunArgument,
    source: Annotated[str | None, typer.Option(help="Only this source.")] = None,
    mislabelled: Annotated[
        bool, typer.Option("--mislabelled", help="Only the tasks whose answer or grader looks wrong.")
    ] = False,
    jsonl: Annotated[bool, typer.Option("--jsonl", help="Print a JSON row per task.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print those rows as one JSON list.")] = False,
) -> None:
    """Print each task's pass rate, and the step at which it was first solved."""
    from freewheel.cli.task_lists import NONE_MISLABELLED, format_mislabelled, format_task
    from freewheel.store.episodes import EpisodeReader
    from freewheel.store.folder import RunFolder
    from freewheel.store.readers.mislabelled import find_mislabelled

    with closing(EpisodeReader(RunFolder.existing(run).episodes)) as reader:
        if source:
            check_name(run, "a source", source, reader.names("source"))
        rows = list(reader.tasks(source))
    if mislabelled:
        rows = find_mislabelled(rows)
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    if mislabelled and not rows and not jsonl:
        print(NONE_MISLABELLED)
    as_text = format_mislabelled if mislabelled else format_task
    for row in rows:
        print(json.dumps(row) if jsonl else as_text(row))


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
        for fault in save_report(watch(runs), html):
            print(f"warning: {printable(fault)}", file=sys.stderr)
        print(f"Wrote {html}. It holds the settings that are safe to share, and a sample of the episodes.")
