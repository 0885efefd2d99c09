"""The few reusable files that hold snapshots of the policy."""

import os
import tempfile
from collections import Counter
from contextlib import ExitStack

from freewheel.records import Snapshot


class SnapshotPool:
    """A file is written again only once nobody holds its snapshot, so no reader sees it change."""

    def __init__(self) -> None:
        self._holds: Counter[str] = Counter()
        self._files = ExitStack()

    def vacant_path(self) -> str:
        for path, holds in self._holds.items():
            if not holds:
                return path
        path = self._new_file()
        self._holds[path] = 0
        return path

    def hold(self, snapshot: Snapshot) -> Snapshot:
        self._holds[snapshot.path] += 1
        return snapshot

    def release(self, snapshot: Snapshot) -> None:
        self._holds[snapshot.path] -= 1

    def close(self) -> None:
        self._files.close()

    def _new_file(self) -> str:
        if not hasattr(os, "memfd_create"):
            return self._files.enter_context(tempfile.NamedTemporaryFile(prefix="freewheel-")).name
        # Unlike a file in /dev/shm, this has no size limit in a container and vanishes if the run is killed.
        descriptor = os.memfd_create("freewheel-weights")
        self._files.callback(os.close, descriptor)
        return f"/proc/{os.getpid()}/fd/{descriptor}"
