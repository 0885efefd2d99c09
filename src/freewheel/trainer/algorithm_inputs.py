"""What an algorithm needs from outside the recipe. It is read once, for every trainer of a run."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from freewheel.config.sections.algorithm import AlgorithmSettings, is_plugin
from freewheel.errors import InputError
from freewheel.model.folder import VALUE_HEAD_FILE, content_hash, find_model


@dataclass(frozen=True)
class AlgorithmInputs:
    plugins: dict[str, bytes] = field(default_factory=dict)
    """The source of each `file.py:function`."""
    reference: Path | None = None
    """None for the model that the run started from."""
    value_head: tuple[Path, bytes] | None = None

    def fingerprint(self, start: Path | None) -> str:
        """Of all that a replay needs from outside the run folder, which may include the `start`ing model."""
        models = [content_hash(each) for each in (self.reference, start) if each]
        return hashlib.sha256(b"".join([*self.plugins.values(), *map(str.encode, models)])).hexdigest()[:16]

    @classmethod
    def gather(
        cls, settings: AlgorithmSettings, *, is_resumed: bool, revision: str = ""
    ) -> "AlgorithmInputs":
        """`revision` is that of the reference."""
        plugins = {}
        for key, part in (("advantage", settings.advantage), ("objective", settings.objective)):
            if is_plugin(part):
                plugins[part] = _existing(key, Path(part.rpartition(":")[0])).read_bytes()
        try:
            reference = find_model(settings.reference, revision) if settings.reference else None
        except InputError as error:
            raise InputError(str(error).replace("model.name", "algorithm.reference")) from None
        if settings.value_head is None or is_resumed:
            return cls(plugins, reference)
        path = Path(settings.value_head)
        path = _existing("value_head", path / VALUE_HEAD_FILE if path.is_dir() else path)
        return cls(plugins, reference, (path, path.read_bytes()))


def _existing(key: str, path: Path) -> Path:
    if not path.is_file():
        raise InputError(
            f"algorithm.{key}: {path} does not exist. Paths in a recipe are relative to the recipe."
        )
    return path
