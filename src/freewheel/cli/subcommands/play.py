"""`freewheel play`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import freewheel
from freewheel.cli.completions import complete_recipe
from freewheel.cli.subcommands.arguments import (
    ApiKeyEnvOption,
    ModelOption,
    OverridesArgument,
    StepOption,
    UrlOption,
)
from freewheel.errors import InputError, RunError
from freewheel.output import stdout_reserved
from freewheel.terminal import printable_json


def play(
    recipe: Annotated[
        str,
        typer.Argument(
            help="A recipe file, a built-in recipe, or a run folder.", autocompletion=complete_recipe
        ),
    ],
    overrides: OverridesArgument = None,
    source: Annotated[str | None, typer.Option(help="The source to play, if there are several.")] = None,
    evaluation: Annotated[str | None, typer.Option("--eval", help="Play a task of this evaluation.")] = None,
    task: Annotated[
        str | None, typer.Option(help="A task's id, or a task as a JSON object. Default: the first task.")
    ] = None,
    index: Annotated[int | None, typer.Option(min=0, help="The task at this position, from 0.")] = None,
    demonstrate: Annotated[
        bool, typer.Option("--demonstrate", help="Play the environment's demonstration.")
    ] = False,
    human: Annotated[bool, typer.Option("--human", help="Type the assistant's turns yourself.")] = False,
    episode: Annotated[
        int | None,
        typer.Option(min=0, max=2**62, help="Repeat the task and the turns of this episode of the run."),
    ] = None,
    url: UrlOption = None,
    model: ModelOption = None,
    api_key_env: ApiKeyEnvOption = None,
    checkpoint: Annotated[Path | None, typer.Option(help="Use this checkpoint, export or run.")] = None,
    step: StepOption = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Type the user's messages. The model answers, with its tools.")
    ] = False,
    time_limits: Annotated[
        bool, typer.Option("--time-limits", help="Apply the recipe's timeouts, which a debugger would hit.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the episode as JSON, and all else on standard error.")
    ] = False,
) -> None:
    """Play one episode and print it as it happens. The environment runs here, so breakpoint() works."""
    from freewheel.cli.live_transcript import episode_as_json

    try:
        with stdout_reserved(as_json):
            played = freewheel.play(
                recipe,
                overrides or (),
                source=source,
                evaluation=evaluation,
                task=_task_choice(task, index),
                demonstrate=demonstrate,
                human=human,
                episode=episode,
                url=url,
                model=model,
                api_key_env=api_key_env,
                checkpoint=checkpoint,
                step=step,
                chat=chat,
                time_limits=time_limits,
            )
    except KeyboardInterrupt:
        raise RunError("The episode was stopped.") from None
    if as_json:
        print(printable_json(episode_as_json(played)))
    raise typer.Exit(1 if played.error else 0)


def _task_choice(task: str | None, index: int | None) -> str | int | dict[str, Any] | None:
    if task is None:
        return index
    if index is not None:
        raise InputError("--task and --index each name a task. Give only one.")
    if not task.lstrip().startswith("{"):
        return task
    try:
        return dict(json.loads(task))
    except (ValueError, RecursionError) as error:
        raise InputError(f"--task begins with a brace, but is not a JSON object: {error}.") from None
