"""Imports the libraries that only some features need."""

import importlib
from importlib.util import find_spec
from typing import Any

from freewheel.errors import InputError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import a module of an optional extra, or say which extra to install for `purpose`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise _missing(module, extra, purpose, str(error)) from None


def check_extra(module: str, extra: str, purpose: str) -> None:
    """Like `import_extra`, without importing: for a module that only workers will import."""
    if find_spec(module) is None:
        raise _missing(module, extra, purpose, "it is not installed")


def _missing(module: str, extra: str, purpose: str, reason: str) -> InputError:
    return InputError(
        f"{purpose} needs {module}, which can't be imported ({reason}). "
        f"Install Freewheel's extra '{extra}': in its folder, pip install '.[{extra}]'."
    )
