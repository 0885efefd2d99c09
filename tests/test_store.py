import json
import sqlite3
from contextlib import closing

import pytest
from models import trace_of

from freewheel.errors import InputError
from freewheel.records import Episode, Task
from freewheel.store.blobs import pack_traces, unpack_traces
from freewheel.store.episodes import WAITING, EpisodeReader, EpisodeWriter
from freewheel.store.folder import RunFolder


def test_traces_survive_packing():
    traces = [trace_of([1, 200_000], [3], [4], [5, 6], logprob=-0.25, version=7), trace_of([9])]
    assert unpack_traces(pack_traces(traces)) == traces


def test_an_episode_is_stored_as_valid_json_whatever_its_info_holds(tmp_path):
    circular = {}
    circular["self"] = circular
    infos = [{"loss": float("nan"), "seen": {1}}, circular]
    writer = EpisodeWriter(tmp_path / "episodes.db")
    task = Task({"id": "'); DROP TABLE episodes; --"})
    writer.add([(Episode(task, number, info=info), WAITING) for number, info in enumerate(infos)], step=0)
    assert writer.close()["unused"] == 2
    with closing(EpisodeReader(tmp_path / "episodes.db")) as reader:
        first, second = json.loads(json.dumps(list(reader.rows()), allow_nan=False))
    assert (first["info"], first["task_id"]) == ({"loss": None, "seen": "{1}"}, task.id)
    assert "self" in second["info"]


def test_a_newer_format_is_refused(tmp_path):
    EpisodeWriter(tmp_path / "episodes.db").close()
    with closing(sqlite3.connect(tmp_path / "episodes.db")) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="format 99"):
        EpisodeReader(tmp_path / "episodes.db")


def test_a_checkpoint_that_is_cut_short_never_gets_its_name(tmp_path):
    folder = RunFolder(tmp_path)
    with folder.new_checkpoint(1) as path:
        (path / "model.safetensors").touch()
    with pytest.raises(OSError), folder.new_checkpoint(2):
        raise OSError("the disk is full")
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step_1"]
