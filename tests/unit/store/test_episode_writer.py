"""What a rollout worker's writer makes durable."""

import asyncio

from freewheel.store.episode_files import writer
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
