"""A worker's idle threads give way to other programs. benchmarks/busy_machine.py times the effect."""

import os
import re
import subprocess
import sys

from freewheel.workers.startup import SETUP


def test_the_openmp_of_a_workers_torch_spins_only_briefly():
    inherited = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment = inherited | dict(SETUP.environment) | {"OMP_DISPLAY_ENV": "verbose"}
    command = [sys.executable, "-c", "import torch"]
    shown = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
    counts = [int(count) for count in re.findall(r"GOMP_SPINCOUNT = '(\d+)'", shown)]
    assert counts and max(counts) <= 3000
