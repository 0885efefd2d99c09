"""A run folder on a network file system. Only the table of mounts is made up."""

import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

import freewheel as fw
from freewheel.store.database import Database
from freewheel.store.disks import is_local
from freewheel.store.episodes import EpisodeReader
from freewheel.store.ledger import Ledger

CRASH = """
import os, sqlite3, sys
db = sqlite3.connect(sys.argv[1], isolation_level=None)
db.executescript("PRAGMA journal_mode = TRUNCATE; PRAGMA cache_size = 1; BEGIN; DELETE FROM episodes;")
db.execute("INSERT INTO notes VALUES ('large', zeroblob(1000000))")
os._exit(0)
"""


@pytest.fixture
def mount(tmp_path, monkeypatch):
    def as_type(kind):
        mounts = [("/", "ext4"), (str(tmp_path), kind), (f"{tmp_path}-other", "xfs")]
        table = [SimpleNamespace(mountpoint=point, fstype=fstype) for point, fstype in mounts]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)
        is_local.cache_clear()

    yield as_type
    is_local.cache_clear()


def add_episodes(database, numbers):
    episodes = [fw.Episode(fw.Task({}), number) for number in numbers]
    Ledger(database).add_evaluated(episodes, numbers[0], "val")


def ids(path):
    return (row["id"] for row in EpisodeReader(path).rows(evaluation="val"))


@pytest.mark.parametrize(
    ("kind", "mode"), [("xfs", "wal"), ("nfs4", "truncate"), ("lustre", "truncate"), ("fuse.new", "truncate")]
)
def test_wal_is_used_only_on_a_local_disk_also_by_a_run_that_began_with_it(tmp_path, mount, kind, mode):
    mount("ext4")
    Database(tmp_path / "episodes.db").close()
    mount(kind)
    with closing(Database(tmp_path / "episodes.db")) as database:
        assert database.execute("PRAGMA journal_mode").fetchone()[0] == mode


def test_a_reader_that_pauses_does_not_hold_up_the_writer(tmp_path, mount):
    mount("nfs")
    with closing(Database(tmp_path / "episodes.db")) as database:
        database.execute("PRAGMA busy_timeout = 0")
        add_episodes(database, range(200))
        reading = ids(tmp_path / "episodes.db")
        assert next(reading) == 0
        add_episodes(database, [200])
        assert [*reading] == [*range(1, 200)]
        assert [*ids(tmp_path / "episodes.db")] == [*range(201)]
        assert not [*tmp_path.glob("*-shm")]


def test_a_reader_sees_nothing_of_a_transaction_that_a_crash_cut_short(tmp_path, mount):
    mount("nfs")
    with closing(Database(tmp_path / "episodes.db")) as database:
        add_episodes(database, range(3))
    subprocess.run([sys.executable, "-c", CRASH, tmp_path / "episodes.db"], check=True)
    assert (tmp_path / "episodes.db-journal").stat().st_size
    assert [*ids(tmp_path / "episodes.db")] == [0, 1, 2]


def test_a_log_that_another_host_is_writing_is_not_opened(tmp_path, mount):
    mount("ext4")
    (tmp_path / ".lock").write_text("process 1 on another-host")
    with closing(Database(tmp_path / "episodes.db")) as database:
        add_episodes(database, [0])
        mount("nfs")
        with pytest.raises(fw.InputError, match="on another host"):
            next(ids(tmp_path / "episodes.db"))
    assert [*ids(tmp_path / "episodes.db")] == [0]
    assert sorted(file.name for file in tmp_path.iterdir()) == [".lock", "episodes.db"]


def test_a_rollback_journal_is_synced_in_full(tmp_path, monkeypatch):
    monkeypatch.setattr("freewheel.store.database.is_local", lambda _: False)
    ((synchronous,),) = Database(tmp_path / "episodes.db").execute("PRAGMA synchronous")
    assert synchronous == 2  # SQLite's number for FULL
