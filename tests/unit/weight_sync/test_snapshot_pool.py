"""The places that snapshots are written to."""

from contextlib import closing

from freewheel.records import Snapshot
from freewheel.weight_sync.snapshot_pool import SnapshotPool


def test_a_held_snapshot_is_never_written_over_or_removed(tmp_path):
    (tmp_path / "weights" / "left by a crash").mkdir(parents=True)
    with closing(SnapshotPool(tmp_path / "weights")) as pool:
        held = pool.hold(Snapshot(0, pool.unused_path("memory"), 0))
        assert pool.unused_path("memory") != held.path
        pool.release(held)
        assert pool.unused_path("memory") == held.path
        held = pool.hold(pool.hold(Snapshot(0, pool.unused_path("disk"), 0, transport="disk")))
        pool.release(held)
        assert [*map(str, (tmp_path / "weights").iterdir())] == [held.path]
        pool.release(held)
        assert not any((tmp_path / "weights").iterdir())
    assert not any(tmp_path.iterdir())
