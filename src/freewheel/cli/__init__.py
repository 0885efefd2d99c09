"""The `freewheel` command."""

import os
import sys

from freewheel.cli.commands import app
from freewheel.errors import InputError, RunError
from freewheel.terminal import printable


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # As with `python -m`, so that `module:Class` finds a module in the working folder.
    sys.path.append(os.getcwd())
    try:
        app(prog_name="freewheel")
    except (InputError, RunError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
