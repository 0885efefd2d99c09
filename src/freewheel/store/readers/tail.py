"""Follows a log that a run may be writing, and reads each line once."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_DECODER = json.JSONDecoder(parse_constant=lambda _: None)


class Tail:
    """A reader's position in a JSON Lines log, so that each poll reads only what is new."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0
        self._last_line = b""
        self.damaged = 0
        """How many complete lines were not a JSON object."""

    def rewind_if_rewritten(self) -> bool:
        """Retention and a resume both rewrite logs. Whoever keeps the rows must then forget them."""
        found = b""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            found = os.pread(file.fileno(), len(self._last_line), self._offset - len(self._last_line))
        if found == self._last_line:
            return False
        self._offset = 0
        self._last_line = b""
        self.damaged = 0
        return True

    def rows(self) -> Iterator[dict[str, Any]]:
        """The new rows, with None for a number that isn't finite. An unfinished line is left for later."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset = self._offset + len(line)
                self._last_line = line
                row = None
                with suppress(ValueError):
                    row = _DECODER.decode(line.decode())
                if isinstance(row, dict):
                    yield row
                else:
                    self.damaged += 1
