"""Imports the libraries that only some features need."""

import importlib
from typing import Any

from freewheel.errors import InputError


def need(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module}, which can't be imported ({error}). "
            f"Install Freewheel's extra '{extra}': in its folder, pip install '.[{extra}]'."
        ) from None
