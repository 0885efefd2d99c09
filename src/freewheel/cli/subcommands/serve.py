"""The command `serve`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from freewheel.cli.subcommands.arguments import BestOption, StepOption
from freewheel.errors import InputError


class Dtype(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


def serve(
    run: Annotated[Path, typer.Argument(help="A run folder, an export, or another model's folder.")],
    step: StepOption = None,
    best: BestOption = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="Any address but loopback needs --api-key-env.")] = "127.0.0.1",
    api_key_env: Annotated[
        str | None, typer.Option(metavar="NAME", help="The variable with the key that clients must send.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The model's name. Default: the folder's.")] = None,
    source: Annotated[
        str | None, typer.Option(help="Format prompts as for this source. Default: the recipe's first.")
    ] = None,
    context: Annotated[
        int | None, typer.Option(min=2, help="The most tokens in a conversation. Default: as in training.")
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD", help="Ignore this field of a request. It may be repeated."),
    ] = None,
    device: Annotated[str | None, typer.Option(help="cpu or cuda:N. Default: the first GPU.")] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Default: as in training.")] = None,
    memory_share: Annotated[
        float | None, typer.Option(help="The share of a GPU for the weights and the cache. Default: 0.8.")
    ] = None,
    max_running: Annotated[
        int | None, typer.Option(min=1, help="The most requests that are decoded at once. Default: 256.")
    ] = None,
) -> None:
    """Serve a checkpoint or an export through OpenAI's chat API, in the format that it was trained in."""
    from freewheel.commands.serve.engine import EngineOptions
    from freewheel.commands.serve.run import ServeOptions, run_server
    from freewheel.commands.serve.target import find_target

    if memory_share is not None and not 0 < memory_share <= 1:
        raise InputError("--memory-share must be above 0 and at most 1.")
    engine = EngineOptions(device, dtype.value if dtype else None, memory_share, max_running)
    options = ServeOptions(host, port, api_key_env, name, source, context, ignore or (), engine)
    run_server(find_target(run, step, best=best), options)
