"""A broken or blocked output never stops a run, and Ctrl-C prints no traceback."""

import os
import signal
import subprocess
import sys
import time

import pytest

from support.runs import COMMAND, RunFiles, after_more_steps, in_background, write_recipe
from support.waiting import eventually

PRINTING = """
import subprocess, sys
from freewheel.output import unfailing_output
from freewheel.monitoring.progress import Progress
with unfailing_output(), Progress(1) as progress, open(sys.argv[1], "w") as file:
    for _ in range(300):
        progress.say("x" * 1000)
        print("\\u20ac\\ud800")
        print("y", file=sys.stderr)
    file.write("done")
"""
STOPPING = """
import asyncio, time
from freewheel.runtime.interrupts import run_interruptibly

async def helper():
    try:
        await asyncio.sleep(100)
    finally:
        raise RuntimeError("cut off")

async def main():
    task = asyncio.create_task(helper())
    try:
        print("started", flush=True)
        await asyncio.sleep(100)
    finally:
        print("tidying", flush=True)
        {wait}
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        print("tidied", flush=True)

try:
    run_interruptibly(main())
except KeyboardInterrupt:
    print("stopped")
"""


@pytest.mark.parametrize("problem", ["reader gone", "reader paused", "disk full", "closed"])
def test_printing_goes_on_whatever_becomes_of_the_output(tmp_path, problem):
    reader, writer = os.pipe()
    if problem == "reader gone":
        os.close(reader)
    redirection = {"disk full": ">/dev/full 2>&1", "closed": ">&- 2>&-"}.get(problem, "")
    command = ["sh", "-c", f'exec "$@" {redirection}', "-", sys.executable, "-c", PRINTING, tmp_path / "out"]
    done = subprocess.run(command, stdout=writer, stderr=writer, timeout=120)
    os.close(writer)
    if problem != "reader gone":
        os.close(reader)
    assert (done.returncode, (tmp_path / "out").read_text()) == (0, "done")


@pytest.mark.parametrize("wait", ["await asyncio.sleep(100)", "time.sleep(100)"])
def test_a_second_ctrl_c_stops_at_once_and_quietly(wait):
    command = [sys.executable, "-c", STOPPING.format(wait=wait)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            for expected in ("started\n", "tidying\n"):
                assert process.stdout.readline() == expected
                time.sleep(0.3)  # to get past the print and into the wait, which shows no sign
                process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60) == ("stopped\n", "")
        finally:
            process.kill()


@pytest.mark.long
def test_ctrl_c_under_tee_leaves_a_checkpoint_of_the_last_step(tmp_path):
    run = RunFiles(tmp_path / "run")
    recipe = write_recipe(tmp_path, run={"steps": 10_000}, checkpoint={"every": 10_000})
    with subprocess.Popen(
        [*COMMAND, "train", recipe], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        try:
            eventually(lambda: run.steps)
            process.stdout.close()
            after_more_steps(run, process)
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 1
        finally:
            process.kill()
    assert run.summary["status"] == "stopped" and run.checkpoints.steps()[-1] == run.summary["steps"]


@pytest.mark.long
def test_a_run_that_gets_ctrl_c_again_and_again_shows_no_traceback(tmp_path):
    run = RunFiles(tmp_path / "run")
    with in_background(write_recipe(tmp_path, run={"steps": 10_000}, eval=[{}])) as process:
        eventually(lambda: run.steps)
        while process.poll() is None:
            process.send_signal(signal.SIGINT)
            time.sleep(0.03)  # the pace of the key presses
        assert process.stderr.read() in ("", "error: The run was stopped before its last step.\n")
    assert run.summary["status"] == "stopped"
