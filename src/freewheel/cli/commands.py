"""The commands and their flags. Each imports what it needs, so that `--help` is quick."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import freewheel
from freewheel.cli.plan import plan
from freewheel.errors import InputError, RunError, suggest
from freewheel.redaction import KNOWN

app = typer.Typer(
    help="Train tool-using language models with asynchronous reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RecipeArgument = Annotated[
    str,
    typer.Argument(
        help="A recipe file, or a built-in such as vault-ppo, calculator, python, search or data."
    ),
]
OverridesArgument = Annotated[
    list[str] | None, typer.Argument(help="Settings to change, such as trainer.lr=3e-6.", show_default=False)
]
RunArgument = Annotated[Path, typer.Argument(help="A run folder.")]
StepOption = Annotated[
    int | None, typer.Option(help="Use the checkpoint of this step. Default: the best healthy one.")
]
SHOWN_EPISODES = 5


class State(StrEnum):
    """The values that `episodes --state` accepts."""

    trained = "trained"
    stale = "stale"
    filtered = "filtered"
    failed = "failed"
    unused = "unused"
    waiting = "waiting"


@app.command()
def train(recipe: RecipeArgument, overrides: OverridesArgument = None) -> None:
    """Train a model from a recipe."""
    with _stoppable():
        freewheel.train(recipe, overrides or ())


@app.command()
def resume(run: RunArgument, overrides: OverridesArgument = None) -> None:
    """Continue a run that was stopped, crashed or needs more steps."""
    with _stoppable():
        freewheel.resume(run, overrides or ())


def _as_json(findings: object) -> str:
    """With secrets hidden, since findings quote error messages."""
    return KNOWN.hide_in_json(json.dumps(findings, indent=2))


@contextmanager
def _stoppable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise RunError("The run was stopped before its last step.") from None


@app.command(name="eval")
def evaluate(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    checkpoint: Annotated[
        Path | None, typer.Option(help="Score this checkpoint, exported model or run.")
    ] = None,
    step: StepOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every score as JSON.")] = False,
) -> None:
    """Score a model on a recipe's evaluations. Given a run folder, score its best healthy checkpoint."""
    from freewheel.cli.scores import format_scores, recipe_to_score
    from freewheel.commands.evaluate import run_evaluation

    scores = run_evaluation(recipe_to_score(recipe, overrides or [], checkpoint, step))
    print(json.dumps(scores, indent=2) if as_json else format_scores(scores))


@app.command()
def check(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    seconds: Annotated[float, typer.Option(min=0.1, help="How long to keep each source under load.")] = 10.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Stress-test a recipe's environments and rewards, with no model."""
    from freewheel.cli.check_report import format_report, report_as_json
    from freewheel.commands.check.run import run_check
    from freewheel.config.loading import load_recipe

    report = run_check(load_recipe(recipe, overrides or ()), seconds)
    print(_as_json(report_as_json(report)) if as_json else format_report(report))
    raise typer.Exit(0 if report.passed else 1)


@app.command()
def curate(
    recipe: RecipeArgument,
    out: Annotated[Path, typer.Argument(help="A new folder, or the folder of a sweep to resume.")],
    overrides: OverridesArgument = None,
    samples: Annotated[int, typer.Option(min=1, help="Episodes per task.")] = 4,
    min_passes: Annotated[
        int, typer.Option("--min", min=0, help="Keep tasks with at least this many passes.")
    ] = 1,
    max_passes: Annotated[
        int | None,
        typer.Option("--max", min=0, help="Keep tasks with at most this many. Default: all but one."),
    ] = None,
    val_share: Annotated[float, typer.Option(min=0, max=1, help="The share of tasks for validation.")] = 0.1,
    max_kept: Annotated[
        int | None, typer.Option("--keep", min=1, help="Stop once this many are kept.")
    ] = None,
    source: Annotated[str | None, typer.Option(help="The source to sweep, if there are several.")] = None,
) -> None:
    """Keep the tasks that the starting model solves only sometimes, as train.jsonl and val.jsonl."""
    from freewheel.cli.task_lists import format_curated
    from freewheel.commands import curate as curation
    from freewheel.config.loading import load_recipe

    if max_passes is None:
        max_passes = samples - 1
    selection = curation.Selection(samples, min_passes, max_passes, val_share, max_kept)
    try:
        loaded = load_recipe(recipe, overrides or ())
        curated = curation.curate(loaded, out.absolute(), source, selection)
    except KeyboardInterrupt:
        raise RunError("The sweep was stopped. Run the same command to resume it.") from None
    print(format_curated(curated, samples, out))
    if loaded.warm_start and loaded.warm_start.sources:
        print(
            "The kept tasks would give a different warm start. To train the model that was swept, add: "
            f"model.name={curated.model} warm_start=false"
        )
    if not any(curated.kept.values()):
        raise RunError("No task was kept. Change the tasks' difficulty, --samples, --min or --max.")


app.command()(plan)


@app.command()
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


@app.command()
def rescore(
    run: RunArgument,
    overrides: OverridesArgument = None,
    recipe: Annotated[
        str | None, typer.Option(help="Take the reward from this recipe, not the run's.")
    ] = None,
    source: Annotated[str | None, typer.Option(help="Only the episodes of this source.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every change as JSON.")] = False,
) -> None:
    """Score a run's episodes with the reward as it is now, and show which ones change rank."""
    from freewheel.cli.rankings import format_rescoring, rescoring_as_json
    from freewheel.commands import rescore as rescoring
    from freewheel.config.loading import load_recipe
    from freewheel.store.folder import RunFolder

    folder = RunFolder.existing(run)
    result = rescoring.rescore(folder, load_recipe(recipe or folder.recipe, overrides or ()), source)
    print(_as_json(rescoring_as_json(result)) if as_json else format_rescoring(result))


@app.command()
def export(
    run: RunArgument,
    out: Annotated[Path, typer.Argument(help="A new folder.")],
    step: StepOption = None,
    best: Annotated[
        bool, typer.Option("--best", help="Use the highest-scoring step, even if its lead is noise.")
    ] = False,
    merge: Annotated[
        bool, typer.Option("--merge", help="Merge LoRA adapters into their base model.")
    ] = False,
) -> None:
    """Write a run's policy as a folder that transformers and vLLM load."""
    from freewheel.commands.export.run import export_policy
    from freewheel.store.folder import RunFolder

    choice = export_policy(run, out, step, best=best, merge=merge)
    print(f"Exported {RunFolder(run).checkpoints.path(choice.step)} to {out}")
    if choice.reason:
        print(choice.reason)


@app.command()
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


@app.command()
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


@app.command()
def trace(run: RunArgument, out: Annotated[Path, typer.Argument(help="A new JSON file.")]) -> None:
    """Write a timeline of each worker's activity, as a trace that Perfetto opens."""
    from freewheel.commands.export.run import export_trace

    export_trace(run, out)
    print(f"Wrote {out}. Open it at https://ui.perfetto.dev")


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write the files.")]) -> None:
    """Write a working environment, tasks and recipe to start from."""
    from freewheel.cli.starter import write_starter

    write_starter(folder)
    print(
        f"Wrote {folder}. Edit shop.py and the tasks, then:\n\n    freewheel train {folder / 'recipe.toml'}"
    )
