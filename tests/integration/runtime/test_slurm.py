"""The shipped script under a real Slurm. `make test-slurm` runs these, as root."""

import json
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from support.paths import ROOT
from support.runs import RunFiles, is_gone, write_recipe
from support.slurm_hosts import SlurmHosts
from support.waiting import eventually

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(3600)]
SCRIPT = ROOT / "examples" / "cluster" / "slurm.sh"
PATIENCE = 600


@pytest.fixture
def slurm(private_cache):
    with tempfile.TemporaryDirectory(dir="/tmp") as short, closing(SlurmHosts(Path(short))) as slurm:
        slurm.environment["RAY_OVERRIDE_RESOURCES"] = json.dumps({"CPU": 1})
        yield slurm


@pytest.mark.parametrize(
    ("nodes", "grace_seconds"), [(1, 0), (2, 300)], ids=["one node, no warning", "two nodes, grace time"]
)
def test_a_job_that_is_preempted_is_requeued_and_resumes(slurm, tmp_path, nodes, grace_seconds):
    recipe = write_recipe(
        tmp_path,
        "Numbered",
        {"options": {"wait": 2.0}},
        run={"steps": 10_000},
        rollout={"max_turns": 2},
        engine={"workers": nodes - 1},
        tools={"workers": 0},
        checkpoint={"every": 1000},
        check={"enabled": False},
    )
    run = RunFiles(tmp_path / "shared run")
    output = tmp_path / "output.txt"
    slurm.start(nodes, grace_seconds)
    flags = [f"--nodes={nodes}", "--gpus-per-node=0", "--time=120", f"--output={output}"]
    job = slurm.submit(*flags, SCRIPT, run.path, recipe, "run.seed=7")

    def wait_for(condition):
        def holds():
            time.sleep(1)
            has_ended = slurm.job(job)["JobState"] in ("FAILED", "COMPLETED", "CANCELLED", "TIMEOUT")
            found = condition()
            assert found or not has_ended, output.read_text()
            return found

        return eventually(holds, PATIENCE)

    wait_for(lambda: len(run.steps) >= 3)
    urgent = slurm.submit("--partition=high", f"--nodes={nodes}", "--wrap=true")
    wait_for(lambda: slurm.job(urgent)["JobState"] == "COMPLETED")
    assert slurm.job(job)["Restarts"] == "1"
    done = len(run.steps)
    if grace_seconds:
        assert run.checkpoints.steps()[-1] == done
    wait_for(lambda: run.events("resumed") and len(run.steps) >= done + 3)
    print(f"Pre-empted after step {done}.", *run.events("resumed"), *run.events("replayed"))

    # The script asks for a signal five minutes before the limit. That is no reason to requeue.
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=5")
    wait_for(lambda: slurm.job(job)["JobState"] == "FAILED")
    assert slurm.job(job)["Restarts"] == "1"
    assert run.summary["status"] == "stopped" and run.checkpoints.steps()[-1] == len(run.steps)
    run.assert_no_episode_was_trained_twice()
    assert run.worst_mismatch < 1e-6
    assert (
        "Traceback" not in output.read_text() and output.read_text().count("Ray runtime started") == 2 * nodes
    )
    daemons = {"sh", "cat", "munged", "slurmctld", "slurmscriptd", "slurmd"}
    eventually(lambda: {process.name() for process in slurm.processes() if not is_gone(process)} <= daemons)
