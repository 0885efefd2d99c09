"""The places that hold snapshots of the policy. One is reused or removed only once nobody holds it."""

import os
import shutil
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from freewheel.records import Snapshot, Transport


class SnapshotPool:
    """Counts who holds each snapshot. Those on disk go under `folder`, which belongs to the pool."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._has_cleared_folder = False
        self._holds: Counter[str] = Counter()
        self._in_memory: list[str] = []
        self._files = ExitStack()

    def unused_path(self, transport: Transport) -> str:
        if transport == "broadcast":
            return ""
        if transport == "disk":
            # Never the same name twice: servers and network file systems remember what they read under it.
            if not self._has_cleared_folder:
                shutil.rmtree(self._folder, ignore_errors=True)  # what a crash left
                self._has_cleared_folder = True
            path = self._folder / os.urandom(6).hex()
            path.mkdir(parents=True)
            return str(path)
        if all(self._holds[path] for path in self._in_memory):
            self._in_memory.append(self._new_file())
        return next(path for path in self._in_memory if not self._holds[path])

    def hold(self, snapshot: Snapshot) -> Snapshot:
        self._holds[snapshot.path] += 1
        return snapshot

    def release(self, snapshot: Snapshot) -> None:
        self._holds[snapshot.path] -= 1
        if snapshot.transport == "disk" and not self._holds[snapshot.path]:
            del self._holds[snapshot.path]
            shutil.rmtree(snapshot.path, ignore_errors=True)

    def close(self) -> None:
        self._files.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _new_file(self) -> str:
        if not hasattr(os, "memfd_create"):
            return self._files.enter_context(tempfile.NamedTemporaryFile(prefix="freewheel-")).name
        # Unlike a file in /dev/shm, this has no size limit in a container and vanishes if the run is killed.
        descriptor = os.memfd_create("freewheel-weights")
        self._files.callback(os.close, descriptor)
        return f"/proc/{os.getpid()}/fd/{descriptor}"
