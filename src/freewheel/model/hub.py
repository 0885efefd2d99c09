"""Fetches models from the Hugging Face hub, and tells which commit a fetched folder holds."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import (
    constants,
    hf_hub_download,
    list_repo_files,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

from freewheel.errors import InputError
from freewheel.terminal import printable

MODEL_KEY = "model.name"
_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$")


@dataclass(frozen=True)
class HubModel:
    """A model on the hub, at a revision. The `key` of its methods is the recipe's, for errors to name."""

    name: str
    revision: str = ""
    """A branch, tag or commit. By default the main branch."""

    @classmethod
    def cached_in(cls, folder: Path) -> "HubModel | None":
        """The commit that a folder of the hub's cache holds, or held."""
        found = _SNAPSHOT.search(str(folder))
        return cls(found[1].replace("--", "/"), found[2]) if found else None

    def fetch_config(self, key: str = MODEL_KEY) -> Path:
        """The commit's folder, which may hold nothing else yet."""
        with self._reporting_errors(key):
            return Path(hf_hub_download(self.name, "config.json", revision=self.revision or None)).parent

    def fetch(self, folder: Path, patterns: Sequence[str], key: str = MODEL_KEY) -> None:
        """Fill the folder that `fetch_config` gave, from the same commit, wherever its branch is by now."""
        has_weights = any(folder.glob("*.safetensors"))
        progress_bars = disable_progress_bars() if has_weights else nullcontext()
        with self._reporting_errors(key), progress_bars:
            snapshot_download(self.name, revision=folder.name, allow_patterns=list(patterns))
            if not any(folder.glob("*.safetensors")):
                # When the listing fails, the client returns what is cached and hides the error.
                list_repo_files(self.name, revision=folder.name)

    def last_fetched_commit(self) -> str | None:
        config = try_to_load_from_cache(self.name, "config.json", revision=self.revision or None)
        return Path(config).parent.name if isinstance(config, str) else None

    @contextmanager
    def _reporting_errors(self, key: str) -> Iterator[None]:
        constants.HF_HUB_DISABLE_TELEMETRY = True
        try:
            yield
        except Exception as error:  # the hub's client has errors of many unrelated kinds
            # This one says only that the cache lacks the file, whatever the hub answered.
            cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else None
            answer = printable(" ".join(str(cause or error).split()))
            revision = f" at revision '{self.revision}'" if self.revision else ""
            raise InputError(
                f"{key}: '{self.name}' is not a folder, and can't be fetched from the Hugging Face "
                f"hub{revision}. {type(cause or error).__name__}: {answer}"
            ) from None
