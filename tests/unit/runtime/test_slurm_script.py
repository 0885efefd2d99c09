"""The shipped script, with programs in place of Ray's, Slurm's and Freewheel's that print their arguments."""

import subprocess

import pytest

from support.paths import ROOT


@pytest.mark.parametrize("exists", [False, True])
def test_overrides_reach_a_new_run_and_are_named_if_the_run_exists(tmp_path, exists):
    for name in ("ray", "freewheel", "squeue", "hostname", "openssl"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\n')
        (tmp_path / name).chmod(0o755)
    if exists:
        (tmp_path / "episodes.db").touch()
    variables = {"PATH": f"{tmp_path}:/usr/bin:/bin", "HOME": str(tmp_path)}
    variables |= {"SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_ID": "1"}
    command = ["bash", ROOT / "examples" / "cluster" / "slurm.sh", tmp_path, "recipe.toml", "run.steps=9"]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert ("freewheel resume" in result.stdout) == exists
    assert ("run.steps=9" in result.stdout) != exists
    assert result.stderr.endswith("not applied again: run.steps\n") == exists
