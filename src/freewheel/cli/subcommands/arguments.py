"""The arguments and flags that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from freewheel.cli.completions import complete_override, complete_recipe

RecipeArgument = Annotated[
    str,
    typer.Argument(
        help="A recipe file, or a built-in such as vault-ppo, calculator, python, search or data.",
        autocompletion=complete_recipe,
    ),
]
OverridesArgument = Annotated[
    list[str] | None,
    typer.Argument(
        help="Settings to change, such as trainer.lr=3e-6.",
        show_default=False,
        autocompletion=complete_override,
    ),
]
BestOption = Annotated[
    bool, typer.Option("--best", help="Use the highest-scoring step, even if its lead is noise.")
]
RunArgument = Annotated[Path, typer.Argument(help="A run folder.")]
StepOption = Annotated[
    int | None, typer.Option(help="Use the checkpoint of this step. Default: the best healthy one.")
]
UrlOption = Annotated[
    str | None,
    typer.Option(help="Use the model at this OpenAI-compatible API, such as http://127.0.0.1:8000/v1."),
]
ModelOption = Annotated[str | None, typer.Option(help="The model's name at --url, if it has several.")]
ApiKeyEnvOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The environment variable that holds the API key for --url."),
]
