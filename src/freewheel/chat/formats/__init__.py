"""How each model family writes a tool call. Start at `protocol.py`; `mistral.py` is the shortest example.

To add a format, write `NAME.py` here with a `FORMAT` in it, and add its name to `CallFormatName` in
`config/sections/model.py`. A model gets the first format that can read what its chat template writes.
"""

from importlib import import_module
from typing import get_args

from freewheel.chat.formats.protocol import CallFormat
from freewheel.config.sections.model import CallFormatName

FORMATS: dict[str, CallFormat] = {
    name: import_module(f"{__name__}.{name}").FORMAT for name in get_args(CallFormatName)
}
