"""The GPU report's small form, so that the script still works on the day that there is a GPU."""

import subprocess
import sys

import pytest

from support.paths import ROOT

REPORT = [sys.executable, ROOT / "benchmarks" / "gpu_report.py", "--small"]


def report(*arguments):
    done = subprocess.run([*REPORT, *arguments], capture_output=True, text=True)
    rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines() if "The whole part" in line]
    return done, {part: result.split(",")[0] for part, _, result in rows}


@pytest.mark.timeout(900)
@pytest.mark.long
def test_every_part_passes_on_the_cpu():
    done, outcomes = report()
    assert done.returncode == 0, done.stdout + done.stderr
    assert list(outcomes) == ["kernels", "runs", "training", "decoding", "trl", "larger", "modes"]
    assert "times as fast as without sharing" in done.stdout and "so ours is" in done.stdout


@pytest.mark.long
def test_a_failed_part_does_not_stop_the_rest(tmp_path):
    (tmp_path / "4B").mkdir()  # a model folder with no model
    done, outcomes = report("training", "kernels", f"--scratch={tmp_path}")
    assert done.returncode == 1 and "training.log" in done.stderr
    assert outcomes == {"training": "FAILED", "kernels": "passed"}
