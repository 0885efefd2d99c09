"""The commands that score without training: `eval`, `compare`, `check`, `curate` and `rescore`."""

import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from freewheel.cli.subcommands.arguments import (
    ApiKeyEnvOption,
    ModelOption,
    OverridesArgument,
    RecipeArgument,
    RunArgument,
    StepOption,
    UrlOption,
)
from freewheel.errors import InputError, RunError
from freewheel.output import stdout_reserved
from freewheel.terminal import printable, printable_json

EvalOption = Annotated[
    list[str] | None, typer.Option("--eval", metavar="NAME", help="Only this evaluation. It may be repeated.")
]
ByOption = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN", help="Break the scores down by this task column, in place of eval.by."),
]


def evaluate(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    checkpoint: Annotated[
        Path | None, typer.Option(help="Score this checkpoint, exported model or run.")
    ] = None,
    step: StepOption = None,
    out: Annotated[
        Path | None, typer.Option(help="A new folder for the episodes, or one to resume. Default: in evals/.")
    ] = None,
    names: EvalOption = None,
    by: ByOption = None,
    url: UrlOption = None,
    model: ModelOption = None,
    api_key_env: ApiKeyEnvOption = None,
    concurrency: Annotated[
        int | None,
        typer.Option(min=1, max=4096, help="With --url, how many episodes run at once. Default: 16."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every score as JSON.")] = False,
) -> None:
    """Score a model on a recipe's evaluations, and keep the episodes.

    Given a run folder, score its best healthy checkpoint.
    """
    from freewheel.cli.scores import format_scores, recipe_to_score
    from freewheel.commands.evaluate.overrides import check_overrides
    from freewheel.commands.evaluate.run import chosen_evaluations, run_evaluation
    from freewheel.config.loading import load_recipe
    from freewheel.rollout.served_assistant import ServedModel

    overrides = overrides or []
    if url is None and (model or api_key_env or concurrency):
        raise InputError(
            "--model, --api-key-env and --concurrency need --url. For a local model, set model.name."
        )
    if url is not None and (checkpoint or step is not None):
        raise InputError("With --url the server has the model, so leave out --checkpoint and --step.")
    if url is None:
        loaded = recipe_to_score(recipe, overrides, checkpoint, step)
        served = None
    else:
        loaded = load_recipe(recipe, overrides)
        served = ServedModel(url, model, api_key_env, concurrency or ServedModel.concurrency)
    if by:
        evaluations = [settings.model_copy(update={"by": by}) for settings in loaded.eval]
        loaded = loaded.model_copy(update={"eval": evaluations})
    chosen = chosen_evaluations(loaded, names or ())
    for note in check_overrides(loaded, overrides, chosen, is_served=url is not None, checkpoint=checkpoint):
        print(printable(note), file=sys.stderr)
    with stdout_reserved(as_json):
        result = run_evaluation(loaded, chosen, out, served)
    if result.scores:
        print(printable_json(result.scores) if as_json else format_scores(result.scores))
    reading = f"freewheel episodes {shlex.quote(str(result.folder))}"
    if result.failures:
        raise RunError(f"{' '.join(result.failures)}\nTo see why: {reading} --state failed")
    print(printable(f"To read the episodes: {reading}"), file=sys.stderr)


def compare(
    a: Annotated[str, typer.Argument(help="A folder of `eval`, a run, or a run's step as RUN@STEP.")],
    b: Annotated[
        str | None, typer.Argument(help="Another. Without it, a run's first and last steps are compared.")
    ] = None,
    names: EvalOption = None,
    by: ByOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print it all as JSON, with every task.")] = False,
) -> None:
    """Compare two evaluations task by task: the difference, its interval, and the tasks won and lost."""
    from freewheel.cli.comparisons import compare_named, format_comparison

    comparisons = compare_named(a, b, names or (), by)
    if as_json:
        print(printable_json({comparison.evaluation: asdict(comparison) for comparison in comparisons}))
    else:
        print("\n\n".join(map(format_comparison, comparisons)))


def check(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    seconds: Annotated[float, typer.Option(min=0.1, help="How long to keep each source under load.")] = 10.0,
    cluster: Annotated[
        bool, typer.Option("--cluster", help="Instead, start the trainer and engines, and try every link.")
    ] = False,
    timeout: Annotated[
        float, typer.Option(min=0.1, help="With --cluster, the seconds that each link may take.")
    ] = 300.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Stress-test a recipe's environments and rewards, with no model. Or rehearse its layout."""
    from freewheel.cli.check_report import format_report, report_as_json
    from freewheel.commands.check.run import run_check
    from freewheel.config.loading import load_recipe

    if cluster:
        from freewheel.cli.rehearsal_report import format_rehearsal, has_passed, rehearsal_as_json
        from freewheel.commands.rehearsal.run import run_rehearsal

        with stdout_reserved(as_json):
            outcomes = run_rehearsal(load_recipe(recipe, overrides or ()), timeout)
        print(printable_json(rehearsal_as_json(outcomes)) if as_json else format_rehearsal(outcomes))
        raise typer.Exit(0 if has_passed(outcomes) else 1)
    with stdout_reserved(as_json):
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
    as_json: Annotated[bool, typer.Option("--json", help="Print the counts as JSON.")] = False,
) -> None:
    """Keep the tasks that the starting model solves only sometimes, as train.jsonl and val.jsonl."""
    from freewheel.cli.task_lists import curated_as_json, format_curated
    from freewheel.commands import curate as curation
    from freewheel.config.loading import load_recipe

    if max_passes is None:
        max_passes = samples - 1
    selection = curation.Selection(samples, min_passes, max_passes, val_share, max_kept)
    try:
        loaded = load_recipe(recipe, overrides or ())
        with stdout_reserved(as_json):
            curated = curation.curate(loaded, out.absolute(), source, selection)
    except KeyboardInterrupt:
        raise RunError("The sweep was stopped. Run the same command to resume it.") from None
    print(
        printable_json(curated_as_json(curated, samples))
        if as_json
        else format_curated(curated, samples, out)
    )
    if loaded.warm_start and loaded.warm_start.sources and not as_json:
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
    with stdout_reserved(as_json):
        result = rescoring.rescore(folder, load_recipe(recipe or folder.recipe, overrides or ()), source)
    print(printable_json(rescoring_as_json(result)) if as_json else format_rescoring(result))
