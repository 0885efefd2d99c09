"""What real workers print reaches the controller's terminal and the run's logs, line by line."""

import asyncio
import math
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from freewheel.redaction import KNOWN
from freewheel.runtime import logs as worker_logs
from freewheel.runtime.local import LocalRuntime
from freewheel.runtime.logs import WorkerLogs
from freewheel.runtime.messages import Call, Start, encode
from freewheel.runtime.protocol import Setup
from freewheel.runtime.ray.actor import RayActor
from freewheel.runtime.worker import WorkerDied

from support.paths import SUPPORT
from support.toy_service import TOY, ToyService
from support.waiting import TIMEOUT

LINE = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \[(.*?)\] (.*)")


@pytest.fixture(autouse=True)
def importable_service(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT.parent), prepend=":")


def logged(file):
    """The label and the text of each line."""
    return [LINE.fullmatch(line).groups() for line in file.read_text().splitlines()]


def test_all_that_a_worker_and_its_children_write_is_labelled_escaped_and_kept(tmp_path, capfd):
    KNOWN.add(["sk-log-7f3a9b2c"])  # only the controller knows it
    code = r"""
import logging, os, subprocess
print("printed \x1b[2J")
logging.warning("logged")
subprocess.run(["echo", "a child says sk-log-7f3a9b2c"])
for piece in (b"10%\r20%\r", b"\nhalf of \xe2\x82", b"\xac \xff\n", b"last\n"):
    os.write(2, piece)
"""

    async def main():
        async with asyncio.timeout(TIMEOUT), LocalRuntime() as runtime:
            worker = await runtime.start("toy/1", TOY())
            await worker.call(ToyService.execute, "print('before the folder')")
            runtime.logs.keep_in(tmp_path / "logs")
            await worker.call(ToyService.execute, code)
            with pytest.raises(WorkerDied):
                await worker.call(ToyService.execute, "import ctypes; ctypes.string_at(0)")
        return worker.pid

    open_files = psutil.Process().num_fds()
    label = f"toy/1, pid {asyncio.run(main())}"
    assert psutil.Process().num_fds() == open_files
    lines = logged(tmp_path / "logs" / "toy-1.log")
    assert {line_label for line_label, _ in lines} == {label}
    texts = [text for _, text in lines]
    assert texts[:8] == [
        "before the folder",
        r"printed \x1b[2J",
        "WARNING:root:logged",
        "a child says (hidden)",
        "10%",
        "20%",
        r"half of € \xff",
        "last",
    ]
    assert "Segmentation fault" in texts[8] and any("in execute" in text for text in texts[9:])
    assert capfd.readouterr() == ("", "".join(f"[{label}] {text}\n" for text in texts))
    assert (tmp_path / "logs").stat().st_mode & 0o777 == 0o700


def test_a_flood_is_bounded_on_disk_and_on_the_terminal(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(worker_logs, "MAX_FILE_BYTES", 10_000)
    monkeypatch.setattr(worker_logs, "SHOWN_SECONDS", 1e9)
    logs = WorkerLogs()
    logs.keep_in(tmp_path)
    for number in range(1000):
        logs.on_output("toy", "pid 1", f"line {number}\n")
    assert {file.name: file.stat().st_size <= 10_000 for file in tmp_path.iterdir()} == {
        "toy.log": True,
        "toy.log.1": True,
    }
    kept = [text for _, text in logged(tmp_path / "toy.log.1") + logged(tmp_path / "toy.log")]
    assert len(kept) > 200 and kept == [f"line {number}" for number in range(1000 - len(kept), 1000)]
    *shown, last = capsys.readouterr().err.splitlines()
    assert shown == [f"[toy, pid 1] line {number}" for number in range(100)]
    assert str(tmp_path) in last


def test_a_log_that_cannot_be_written_is_reported_once_and_stops_nothing(tmp_path, capsys):
    (tmp_path / "toy.log").symlink_to("/dev/full")
    logs = WorkerLogs()
    logs.keep_in(tmp_path)
    logs.on_output("toy", "pid 1", "one\n")
    logs.on_output("toy", "pid 1", "two\n")
    problem, *shown = capsys.readouterr().err.splitlines()
    assert "can't be written" in problem and shown == ["[toy, pid 1] one", "[toy, pid 1] two"]


def test_a_line_is_printed_above_the_progress_bar_of_a_terminal():
    script = """
from freewheel.monitoring.progress import Progress
from freewheel.output import unfailing_output
from freewheel.runtime.logs import WorkerLogs
with unfailing_output(), Progress(1) as progress:
    progress.say("begun")
    progress._live.refresh()
    WorkerLogs().on_output("toy", "pid 1", "[bold]hello\\n")
"""
    reader, terminal = os.openpty()
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run([sys.executable, "-c", script], stdout=terminal, stderr=terminal, env=environment)
    screen = os.read(reader, 2**16).decode()
    os.close(reader)
    os.close(terminal)
    # The bar is erased, the line is written, and the bar is drawn again below it.
    assert re.search(r"\x1b\[1A\x1b\[2K\[toy, pid 1\] \[bold\]hello\r\nstarting the workers", screen), screen


def test_an_actor_holds_its_workers_output_for_the_controller(capfd, monkeypatch):
    """The actor's class, without Ray."""
    monkeypatch.setitem(sys.modules, "ray.util", SimpleNamespace(get_node_ip_address=lambda: "127.0.0.1"))

    async def main():
        actor = RayActor()
        await actor.open(Setup(), {}, os.getcwd())
        await actor.renew_lease(math.inf)
        try:
            pid = await actor.fork(0, "toy")
            first = encode(Start(TOY().path, [], {}, []))
            first += encode(Call(None, "execute", ("print('hello')",), {}))
            await actor.write(pid, 0, first)
            assert await asyncio.wait_for(actor.output(), TIMEOUT) == [("toy", f"pid {pid}", "hello\n")]
            second = encode(Call(None, "execute", ("print('bye'); raise SystemExit",), {}))
            await actor.write(pid, len(first), second)
            offset = 0
            while data := await actor.read(pid, offset):
                offset += len(data)
        finally:
            last = await actor.close()
        assert last[0][2].startswith("bye\n")

    asyncio.run(main())
    assert capfd.readouterr() == ("", "")
