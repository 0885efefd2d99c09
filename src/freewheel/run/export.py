"""Copies a checkpoint's policy out as a plain Hugging Face folder."""

from pathlib import Path

from freewheel.errors import InputError
from freewheel.model.folder import POLICY_FILES, VALUE_HEAD_FILE, copy_files
from freewheel.store.folder import RunFolder, built_aside


def export_policy(run: Path, destination: Path, step: int | None) -> Path:
    """Returns the checkpoint that was used. The value head stays in a file of its own, as vLLM requires."""
    checkpoint = RunFolder.existing(run).checkpoint(step)
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{destination} is already in use and won't be overwritten. Choose another folder.")
    try:
        with built_aside(destination.resolve()) as partial:
            copy_files((*POLICY_FILES, VALUE_HEAD_FILE), checkpoint, partial)
    except OSError as error:
        raise InputError(f"{destination} can't be written: {error.strerror}.") from None
    return checkpoint
