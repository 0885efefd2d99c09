"""The commands that run episodes or rewards without training: `eval`, `check`, `curate` and `rescore`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from freewheel.cli.subcommands.arguments import OverridesArgument, RecipeArgument, RunArgument, StepOption
from freewheel.errors import RunError
from freewheel.terminal import printable_json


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
    print(printable_json(report_as_json(report)) if as_json else format_report(report))
    raise typer.Exit(0 if report.passed else 1)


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
    print(printable_json(rescoring_as_json(result)) if as_json else format_rescoring(result))
