import json
import pkgutil
import re
import subprocess
import sys

import pytest

from freewheel.envs.runtime.service import ENV_SERVICE
from freewheel.runtime.service import Service
from freewheel.workers.api import EMBEDDED_ENGINE, MODEL_TOOLS, SERVER_ENGINE, TRAINER

from support.paths import SUPPORT

WRONG_CALLS = SUPPORT / "wrong_calls.py"


def test_mypy_refuses_each_wrong_call_and_no_right_one(tmp_path):
    expected = set()
    for number, line in enumerate(WRONG_CALLS.read_text().splitlines(), start=1):
        marker = re.search(r"  # ([a-z-]+)$", line)
        if marker:
            expected.add((number, marker[1]))
    assert expected
    options = ["--output=json", "--follow-imports=silent", "--no-site-packages", f"--cache-dir={tmp_path}"]
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", *options, WRONG_CALLS],
        cwd=SUPPORT.parents[1] / "src",  # with no libraries to read, it takes seconds
        capture_output=True,
        text=True,
    )
    reports = map(json.loads, checked.stdout.splitlines())
    found = {(report["line"], report["code"]) for report in reports if report["severity"] == "error"}
    assert found == expected, checked.stdout + checked.stderr


@pytest.mark.parametrize("service_type", [TRAINER, EMBEDDED_ENGINE, SERVER_ENGINE, MODEL_TOOLS, ENV_SERVICE])
def test_a_service_type_names_a_service(service_type):
    """Its path is the one part that mypy can't check."""
    assert issubclass(pkgutil.resolve_name(service_type.path), Service)
