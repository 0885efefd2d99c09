"""The files and models that an algorithm needs from outside the recipe."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from freewheel.config.sections.algorithm import AlgorithmSettings, is_plugin
from freewheel.errors import InputError
from freewheel.model.folder import VALUE_HEAD_FILE, content_hash, find_model


@dataclass(frozen=True)
class AlgorithmInputs:
    """Read once by the controller, so that every rank and every restarted trainer gets the same content."""

    plugins: dict[str, bytes] = field(default_factory=dict)
    """The source of each `file.py:function`."""
    reference: Path | None = None
    """None for the model that the run started from."""
    value_head: tuple[Path, bytes] | None = None

    def fingerprint(self, start: Path | None) -> str:
        """A hash of all that redoing a step needs from outside the run folder.

        `start` is the starting model, if that is needed.
        """
        digest = hashlib.sha256()
        for source in self.plugins.values():
            digest.update(source)
        for model in (self.reference, start):
            if model:
                digest.update(content_hash(model).encode())
        return digest.hexdigest()[:16]

    @classmethod
    def gather(
        cls, settings: AlgorithmSettings, *, is_resumed: bool, revision: str = ""
    ) -> "AlgorithmInputs":
        """`revision` is that of the reference."""
        plugins = {}
        for key, part in (("advantage", settings.advantage), ("objective", settings.objective)):
            if is_plugin(part):
                file, _, _ = part.rpartition(":")
                plugins[part] = _read(key, Path(file))
        reference = None
        if settings.reference:
            reference = find_model(settings.reference, revision, "algorithm.reference")
        if settings.value_head is None or is_resumed:
            return cls(plugins, reference)
        path = Path(settings.value_head)
        if path.is_dir():
            path = path / VALUE_HEAD_FILE
        return cls(plugins, reference, (path, _read("value_head", path)))


def _read(key: str, path: Path) -> bytes:
    if not path.is_file():
        raise InputError(
            f"algorithm.{key}: {path} does not exist. Paths in a recipe are relative to the recipe."
        )
    return path.read_bytes()
