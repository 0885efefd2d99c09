"""The `freewheel` command: its flags, and how it prints results. The work itself is in `commands`.

Start at `app.py`, which lists the commands. `subcommands/` declares their flags, and the other modules format
their results. `main` here turns errors into exit codes.
"""

import os
import signal
import sys

from freewheel.cli.app import app
from freewheel.errors import InputError, RunError
from freewheel.output import unfailing_output
from freewheel.terminal import printable


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # As with `python -m`, so that `module:Class` finds a module in the working folder.
    sys.path.append(os.getcwd())
    try:
        app(prog_name="freewheel")
    except (InputError, RunError) as error:
        with unfailing_output():
            print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        # Python's own handler would answer a Ctrl-C during the exit with a traceback.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
