"""Every transport ends with the number of the weights, so that an engine can tell which ones it got."""

from pathlib import Path

from freewheel.errors import RunError

STAMP_FILE = "revision"


def check_stamp(found: int, expected: int) -> None:
    if found != expected:
        raise RunError(f"After a sync it held the weights of step {found}, not those of step {expected}.")


def write_stamp(folder: Path, revision: int) -> None:
    (folder / STAMP_FILE).write_text(str(revision))


def read_stamp(folder: Path) -> int:
    return int((folder / STAMP_FILE).read_text())
