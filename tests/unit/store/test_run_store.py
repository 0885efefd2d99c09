"""The run store: episodes, checkpoints and logs stay consistent through crashes and damage."""

import json
import sqlite3
from contextlib import closing

import pytest

from freewheel.errors import InputError
from freewheel.records import Episode, Task
from freewheel.store.blobs import pack_traces, unpack_traces
from freewheel.store.checkpoints import keep_checkpoint
from freewheel.store.database import Database
from freewheel.store.episodes import WAITING, EpisodeReader
from freewheel.store.folder import RunFolder
from freewheel.store.run_store import RunStore

from support.models import make_record, trace_of


@pytest.fixture
def run_store(tmp_path):
    with closing(RunStore(RunFolder(tmp_path))) as opened:
        yield opened


def write_checkpoint(checkpoints, step):
    partial = checkpoints.begin(step)
    (partial / "model.safetensors").write_bytes(bytes(range(100)))
    checkpoints.commit(step, partial)
    return checkpoints.path(step)


def test_traces_survive_packing():
    traces = [trace_of([1, 200_000], [3], [4], [5, 6], logprob=-0.25, version=7), trace_of([9])]
    assert unpack_traces(pack_traces(traces)) == traces


def test_an_episode_is_stored_as_valid_json_whatever_its_info_holds(run_store):
    circular = {}
    circular["self"] = circular
    infos = [{"loss": float("nan"), "seen": {1}}, circular]
    task = Task({"id": "'); DROP TABLE episodes; --"})
    episodes = [Episode(task, number, info=info) for number, info in enumerate(infos)]
    run_store.ledger.start(episodes)
    run_store.ledger.end([(episode, WAITING) for episode in episodes], step=0)
    with closing(EpisodeReader(run_store.folder.episodes)) as reader:
        first, second = json.loads(json.dumps(list(reader.rows(traces=False)), allow_nan=False))
    assert (first["info"], first["task_id"]) == ({"loss": None, "seen": "{1}"}, task.id)
    assert "self" in second["info"]


@pytest.mark.parametrize("open_it", [EpisodeReader, Database])
def test_a_newer_format_is_refused(run_store, open_it):
    with closing(sqlite3.connect(run_store.folder.episodes)) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="format 99"):
        open_it(run_store.folder.episodes)


def test_a_checkpoint_that_is_cut_short_never_gets_its_name_and_is_removed(run_store):
    write_checkpoint(run_store.checkpoints, 0)
    (run_store.checkpoints.begin(1) / "model.safetensors").touch()
    assert run_store.checkpoints.steps() == [0]
    RunStore(run_store.folder).close()
    assert [path.name for path in (run_store.folder.path / "checkpoints").iterdir()] == ["step_0"]


@pytest.mark.parametrize(
    ("name", "content", "damage"),
    [
        ("model.safetensors", bytes(range(99)), "not as it was written"),
        ("model.safetensors", bytes([1, *range(1, 100)]), "not as it was written"),
        ("model.safetensors", None, "missing"),
        ("state.json", b'{"form', "state.json can't be read"),
        ("state.json", None, "state.json can't be read"),
    ],
)
def test_a_damaged_checkpoint_is_detected(run_store, name, content, damage):
    file = write_checkpoint(run_store.checkpoints, 3) / name
    assert run_store.checkpoints.find_damage(3) is None
    if content:
        file.write_bytes(content)
    else:
        file.unlink()
    with pytest.raises(InputError, match=damage):
        run_store.checkpoints.find()


def test_retention_spares_a_checkpoint_for_as_long_as_it_is_in_use(run_store):
    checkpoints = run_store.checkpoints
    first, *_ = [write_checkpoint(checkpoints, step) for step in (1, 2, 3)]
    with keep_checkpoint(first):
        checkpoints.keep_only([3], among=[1, 2, 3])
        assert checkpoints.steps() == [1, 3]
    checkpoints.keep_only([3], among=[1, 3])
    assert checkpoints.steps() == [3]


@pytest.mark.parametrize("logged", [b"", b'{"step": 1, "ti', b"whole", b"ahead"])
def test_the_metrics_are_repaired_to_match_the_log(run_store, logged):
    rows = [{"step": step, "time": float(step), "train/episodes": 0} for step in (1, 2, 3)]
    for row in rows[:2]:
        record = make_record([], [])
        record.step = row["step"]
        run_store.steps.record(record)
        run_store.steps.commit(record, row)
    lines = [json.dumps(row).encode() + b"\n" for row in rows]
    run_store.folder.metrics.write_bytes(
        {b"whole": b"".join(lines[:2]), b"ahead": b"".join(lines)}.get(logged, logged)
    )
    with closing(RunStore(run_store.folder)) as reopened:
        assert reopened.folder.metrics.read_bytes() == b"".join(lines[:2])
        assert reopened.journal.step == 2 <= reopened.journal.seconds
