"""An image is stored once, comes back as it was, and goes with the last episode that has it."""

from freewheel.chat.messages import as_messages
from freewheel.image import images_in
from freewheel.records import Episode, Task, Trace
from freewheel.store.database import Database
from freewheel.store.episodes import EpisodeReader
from freewheel.store.ledger import Ledger

from support.pictures import file_of, part_of, picture

LOOKALIKES = ["data:image/png;base64,AAAA", "data:image/png;base64,A", "stored-image:" + "0" * 64]


def episode_with(id, *seeds):
    parts = [part_of(file_of(picture(seed, 100, 100))) for seed in seeds]
    task = Task({"image": parts[0]["image_url"]["url"], "texts": LOOKALIKES})
    messages = as_messages([{"role": "user", "content": parts}])
    return Episode(task, id, "s", messages=messages, traces=[Trace()], reward=1.0)


def test_images_are_stored_once_and_read_back_and_pruned(tmp_path):
    database = Database(tmp_path / "episodes.db")
    ledger = Ledger(database)
    episodes = [*(episode_with(id, 0, 1, 0) for id in range(8)), episode_with(8, 0, 2)]
    ledger.start(episodes)
    ledger.end([(episode, "trained") for episode in episodes[:8]], step=1)
    ledger.end([(episodes[8], "trained")], step=5)
    for _ in range(2):  # the second replaces the first
        ledger.add_evaluated([episode_with(0, 3)], 1, "val")

    def stored_images():
        return database.execute("SELECT count(*) FROM images").fetchone()[0]

    assert stored_images() == 4
    assert database.execute("SELECT max(length(details)) FROM episodes").fetchone()[0] < 2000
    reader = EpisodeReader(tmp_path / "episodes.db")
    for found in (ledger.episodes(range(9)), list(reader.scored())):
        for read, written in zip(found, episodes, strict=True):
            assert (read.task, read.messages) == (written.task, written.messages)
            assert read.traces[0].images == images_in(written.messages)
    assert [row["messages"] for row in reader.rows()] == [episode.messages for episode in episodes]
    assert list(ledger.last_played_tasks("s", of_evaluation=False)) == [episodes[0].task]

    ledger.prune(2, [])
    assert stored_images() == 2
    assert ledger.episodes([8])[0].messages == episodes[8].messages
    ledger.prune(9, [])
    assert stored_images() == 0
