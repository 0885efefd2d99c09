"""Appends one rollout worker's episodes to its files."""

import asyncio
import os
import zlib
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from freewheel.records import FileLocation
from freewheel.store.episode_files.layout import BLOCK_IDS, file_of
from freewheel.store.files import fsync, is_private, make_private
from freewheel.store.folder import RunFolder


class PackedEpisode(NamedTuple):
    """An episode's two parts, as they go into a file."""

    id: int
    text: bytes
    traces: bytes
    secrets: list[str]
    """Those that it quotes."""


class EpisodeWriter:
    """A thread does the writing. The episodes that end meanwhile share the next write, and its fsync."""

    def __init__(self, run: Path, number: int) -> None:
        """No other writer of the run may ever have had this `number`."""
        self._run = run
        self._number = number
        self._waiting: list[PackedEpisode] = []
        self._next_write: asyncio.Task[dict[int, FileLocation]] | None = None
        self._lock = asyncio.Lock()

    async def write(self, episode: PackedEpisode) -> FileLocation:
        """Returns once it is on the disk, so that no row ever refers to what a host or a power cut lost."""
        self._waiting.append(episode)
        self._next_write = self._next_write or asyncio.create_task(self._write_waiting())
        return (await asyncio.shield(self._next_write))[episode.id]

    async def _write_waiting(self) -> dict[int, FileLocation]:
        async with self._lock:
            by_block = defaultdict(list)
            for episode in self._waiting:
                by_block[episode.id // BLOCK_IDS].append(episode)
            self._waiting = []
            self._next_write = None
            locations: dict[int, FileLocation] = {}
            for block, episodes in by_block.items():
                locations |= await asyncio.to_thread(self._append, block, episodes)
            return locations

    def _append(self, block: int, episodes: list[PackedEpisode]) -> dict[int, FileLocation]:
        path = file_of(self._run, block, self._number)
        path.parent.mkdir(parents=True, exist_ok=True)
        is_new = not path.exists()
        locations = {}
        with path.open("ab") as file:
            if is_private(RunFolder(self._run).episodes) or any(episode.secrets for episode in episodes):
                make_private(path)
            for episode in episodes:
                sizes = (len(episode.text), len(episode.traces))
                checksum = zlib.crc32(episode.traces)
                locations[episode.id] = FileLocation(block, self._number, file.tell(), *sizes, checksum)
                file.write(episode.text)
                file.write(episode.traces)
            file.flush()
            os.fsync(file.fileno())
        if is_new:
            for folder in (path.parent, path.parent.parent, self._run):
                fsync(folder)
        return locations
