"""Where results that can be computed again are kept."""

import os
from pathlib import Path


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "freewheel"
    return Path(os.environ.get("FREEWHEEL_CACHE") or default).absolute()
