"""The trackers' real processes and libraries. Weights & Biases stays offline."""

import asyncio
import os
import signal
import struct
from contextlib import closing, suppress

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import freewheel as fw
from freewheel import extras
from freewheel.store.folder import RunFolder
from freewheel.store.run_store import RunStore
from freewheel.trackers import relays

from support.runs import RunFiles, freewheel, write_recipe
from support.waiting import until

RECIPE = """
[health]
webhook = "https://example.com/hunter2"
[trainer]
lr = 0.25
[trackers.wandb]
project = "vaults"
mode = "offline"
"""


@pytest.fixture
def run_store(tmp_path, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setattr(relays, "LAST_SECONDS", 200)  # however busy the machine is
    folder = RunFolder(tmp_path)
    folder.recipe.write_text(RECIPE)
    with closing(RunStore(folder)) as opened:
        yield opened


def relay(run_store, name, rows=(), meanwhile=None):
    """Log the rows while a tracker runs, and return the failures that it reported."""
    failures = []

    async def main():
        async with relays.relaying([name], run_store.folder, failures.append):
            for step, metrics in rows:
                run_store.journal.metrics(run_store.journal.row(step, metrics))
            if meanwhile:
                await meanwhile(failures)

    asyncio.run(main())
    return failures


async def copier_of(run_store):
    def find():
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if str(run_store.folder.path) in child.cmdline():
                    return child
        return None

    return await until(find)


def rewards(run_store):
    events = EventAccumulator(str(run_store.folder.trackers / "tensorboard")).Reload()
    return sorted((scalar.step, scalar.value) for scalar in events.Scalars("reward"))


def test_tensorboard_gets_each_row_once_across_a_resume_and_text_as_text(run_store):
    run_store.journal.event("alert", "![x](http://example.com/x)\n<b>\x1b[31m")
    assert relay(run_store, "tensorboard", [(1, {"reward": 0.5, "loss": float("nan")})]) == []
    assert relay(run_store, "tensorboard", [(2, {"reward": 0.75})]) == []
    assert rewards(run_store) == [(1, 0.5), (2, 0.75)]
    events = EventAccumulator(str(run_store.folder.trackers / "tensorboard")).Reload()
    (alert,) = events.Tensors("events/alert")
    recipe = events.Tensors("recipe")[0].tensor_proto.string_val[0]
    assert alert.tensor_proto.string_val == [b"    ![x](http://example.com/x)\n    <b>\\x1b[31m"]
    assert b"trainer.lr = 0.25" in recipe and b"hunter2" not in recipe


def wandb_records(file):
    """LevelDB's log: a header of 7 bytes, then records with 7 of their own, in blocks of 32 KB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = file.read_bytes()
    offset = 7
    assert len(data) < 2**15
    while offset < len(data):
        _, length, _ = struct.unpack_from("<IHB", data, offset)
        start = offset + 7
        offset = start + length
        yield Record.FromString(data[start:offset])


def test_wandb_gets_the_settings_the_events_and_an_evaluation_that_comes_late(run_store, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")  # for this process, which reads the file
    run_store.journal.event("alert", "Something is up.")
    run_store.folder.summary.write_text('{"status": "finished"}')
    assert (
        relay(run_store, "wandb", [(1, {"reward": 0.5}), (2, {"reward": 0.75}), (1, {"eval/val/reward": 1})])
        == []
    )
    (file,) = run_store.folder.trackers.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(file))

    def records_of(kind):
        return [getattr(record, kind) for record in records if record.HasField(kind)]

    rows = []
    for history in records_of("history"):
        rows.append({item.key or item.nested_key[0]: item.value_json for item in history.item})
    assert [(row["step"], row.get("reward"), row.get("eval/val/reward")) for row in rows] == [
        ("1", "0.5", None),
        ("2", "0.75", None),
        ("1", None, "1"),
    ]
    run = records_of("run")[0]
    assert (run.project, run.display_name) == ("vaults", run_store.folder.path.name)
    assert {item.key: item.value_json for item in run.config.update}["trainer.lr"] == "0.25"
    assert [(record.glob_name, record.step_metric) for record in records_of("metric")] == [("*", "step")]
    assert (
        [record.exit_code for record in records_of("exit")] == [0]
        and not records_of("stats")
        and not records_of("environment")
    )
    assert b"step 0, alert: Something is up." in file.read_bytes() and b"hunter2" not in file.read_bytes()


def test_a_tracker_that_is_killed_is_reported_and_then_catches_up(run_store):
    async def kill(failures):
        (await copier_of(run_store)).kill()
        await until(lambda: failures)

    (failure,) = relay(run_store, "tensorboard", [(1, {"reward": 0.5})], kill)
    assert "tensorboard failed: it ended with status -9" in failure
    assert set(rewards(run_store)) == {(1, 0.5)}


def test_a_tracker_that_hangs_is_ended(run_store, monkeypatch):
    monkeypatch.setattr(relays, "LAST_SECONDS", 0.1)
    stopped = []

    async def stop(_):
        stopped.append(await copier_of(run_store))
        stopped[0].suspend()

    (failure,) = relay(run_store, "tensorboard", meanwhile=stop)
    assert "had not taken the last rows" in failure and not stopped[0].is_running()


def test_a_tracker_that_cannot_write_says_why(run_store):
    run_store.folder.trackers.mkdir()
    (run_store.folder.trackers / "tensorboard").touch()
    (failure,) = relay(run_store, "tensorboard")
    assert "File exists" in failure and failure.endswith("tensorboard.log.")


def test_a_missing_extra_is_named_before_anything_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda module: None)
    with pytest.raises(fw.InputError, match=r"trackers\.wandb needs wandb.*pip install '\.\[wandb\]'"):
        fw.train(write_recipe(tmp_path), ["trackers.wandb=true"])
    assert not (tmp_path / "run").exists()


@pytest.mark.long
def test_a_run_outlives_a_tracker_whose_library_crashes(tmp_path):
    (tmp_path / "wandb.py").write_text("import os\nos.abort()\n")
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    recipe = write_recipe(tmp_path, trackers={"wandb": {"mode": "offline"}}, engine={"workers": 0})
    freewheel("train", recipe, env=os.environ | {"PYTHONPATH": path})
    run = RunFiles(tmp_path / "run")
    run.assert_each_step_was_done_once()
    (failure,) = run.events("tracker_failed")
    assert f"status -{signal.SIGABRT:d}" in failure
