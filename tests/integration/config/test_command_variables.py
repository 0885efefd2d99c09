"""Which environment variables reach an agent that is a command."""

import asyncio
import sys

import pytest

import freewheel as fw
from freewheel.envs.agent import command_agent


def test_a_command_gets_only_the_variables_that_the_recipe_passes(monkeypatch):
    monkeypatch.setenv("PASSED", "1")
    monkeypatch.setenv("KEPT_BACK", "1")
    code = "import json, os; print(json.dumps(list(os.environ)))"
    agent = command_agent((sys.executable, "-c", code), variables=("PASSED",))
    seen = set(asyncio.run(agent.run(fw.Task({}), fw.Endpoint("url", "key", "model"))))
    assert {"PASSED", "PATH", "OPENAI_BASE_URL"} <= seen and not {"KEPT_BACK", "PYTEST_CURRENT_TEST"} & seen
    with pytest.raises(fw.InputError, match="MISSING is not set"):
        command_agent((sys.executable,), variables=("MISSING",))
