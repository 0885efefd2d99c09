"""What stands for an environment's code in the hashes that a run stores and compares at a resume."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from freewheel.envs.env import Env
from freewheel.envs.source_files import hashes

PACKAGE = Path(__file__).parents[1]
BUILT_IN_REVISIONS: dict[str, int] = {}
"""By class name, with 1 for any that isn't listed. Raise one when that class comes to score differently."""
FIRST_RELEASE_HASHES = Path(__file__).with_name("first_release_hashes.json")
"""The first release hashed its own files too. These are its hashes, for the classes that score as then."""


@dataclass(frozen=True)
class EnvCode:
    """The user's files count by their content, and a built-in class by its name and revision.

    So an upgrade that only moves or rewords Freewheel's files is not taken for an edit of the reward.
    """

    user_files: Mapping[str, bytes]
    built_in: str | None
    """The name of the class of Freewheel's that the environment is, or derives from, other than `Env`."""

    @classmethod
    def of(cls, env: type[Env], sources: Mapping[str, bytes]) -> "EnvCode":
        user_files = {file: text for file, text in sources.items() if not Path(file).is_relative_to(PACKAGE)}
        built_ins = [ancestor.__name__ for ancestor in env.__mro__ if _is_built_in(ancestor)]
        return cls(user_files, built_ins[0] if built_ins else None)

    @property
    def built_in_version(self) -> list[str]:
        """Empty if it has no built-in class."""
        return [f"{self.built_in} {BUILT_IN_REVISIONS.get(self.built_in, 1)}"] if self.built_in else []

    def hashes(self) -> list[str]:
        return hashes(self.user_files) + self.built_in_version

    def first_release_hashes(self) -> list[str]:
        """The first release's hashes, unless the built-in class now scores differently."""
        released = json.loads(FIRST_RELEASE_HASHES.read_bytes())
        if self.built_in not in released or self.built_in in BUILT_IN_REVISIONS:
            return self.hashes()
        return sorted(hashes(self.user_files) + released[self.built_in])


def _is_built_in(ancestor: type) -> bool:
    if ancestor in Env.__mro__ or ancestor.__module__.partition(".")[0] != "freewheel":
        return False
    # Adapters and agents make classes as they load, and name them for the user's settings.
    return getattr(sys.modules[ancestor.__module__], ancestor.__name__, None) is ancestor
