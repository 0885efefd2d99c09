"""The files of rollout workers: what is made durable, what is removed, and what can't be read."""

import asyncio
from pathlib import Path

import pytest

from freewheel.dashboard.run_reader import RunReader
from freewheel.errors import InputError
from freewheel.records import FileLocation
from freewheel.store.episode_files import layout, writer
from freewheel.store.folder import RunFolder


def test_a_new_files_folders_are_synced_once(tmp_path, monkeypatch):
    async def main():
        episodes = writer.EpisodeWriter(tmp_path, 7)
        for number in range(2):
            await episodes.write(writer.PackedEpisode(number, b"text", b"traces", []))

    synced = []
    monkeypatch.setattr(writer, "fsync", synced.append)
    RunFolder(tmp_path).episodes.touch()
    asyncio.run(main())
    assert synced == [tmp_path / "episodes" / "0", tmp_path / "episodes", tmp_path]


def test_retention_removes_only_the_files_of_writers(tmp_path):
    unused, beside_notes, needed = (layout.file_of(tmp_path, block, 7) for block in range(3))
    notes = beside_notes.with_name("notes.jsonl")
    for file in (unused, beside_notes, needed, notes):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    layout.remove_blocks(tmp_path, lambda ids: 2 * layout.BLOCK_IDS in ids)
    assert set((tmp_path / "episodes").rglob("*")) == {notes.parent, notes, needed.parent, needed}


def test_a_private_file_is_named(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    with monkeypatch.context() as patched, pytest.raises(InputError, match=r"7\.bin can't be read"):
        patched.setattr(Path, "open", refuse)  # since root may read any file
        layout.read_text(tmp_path, FileLocation(0, 7, 0, 1, 1, 0))


def test_a_link_to_another_runs_episodes_is_not_followed(tmp_path):
    text = layout.Text("{}", "{}", {})
    location = FileLocation(0, 7, 0, len(text.packed()), 0, 0)
    private, linked_file = (layout.file_of(tmp_path / run, 0, 7) for run in ("private", "file"))
    for file in (private, linked_file):
        file.parent.mkdir(parents=True)
    private.write_bytes(text.packed())
    linked_file.symlink_to(private)
    with pytest.raises(InputError, match="is a link out of `episodes`"):
        layout.read_text(tmp_path / "file", location)

    # A run's owner may keep the whole folder on another disk, but the dashboard shows others' runs too.
    moved = RunFolder(tmp_path / "moved")
    moved.path.mkdir()
    (moved.path / "episodes").symlink_to(tmp_path / "private" / "episodes")
    assert layout.read_text(moved.path, location) == text
    with pytest.raises(InputError, match="episodes is a link out of"), RunReader(moved, "moved").database():
        pass
