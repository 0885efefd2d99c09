"""The version of everything in a run folder."""

from pathlib import Path

from freewheel.errors import InputError

FORMAT = 2
"""In format 1, each trace of an episode held all its tokens. `blobs.py` reads both."""


def check_format(found: int, path: Path) -> None:
    if found > FORMAT:
        raise InputError(f"{path} has format {found}, and this Freewheel reads up to {FORMAT}. Upgrade it.")
