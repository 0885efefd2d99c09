"""An agent that is a program: what it is given, and that nothing of it outlives its episode."""

import asyncio
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from freewheel.envs.agent_command import run_command
from freewheel.gateway.endpoint import Endpoint
from freewheel.records import Task

from support.gateway_agents import play_all
from support.runs import is_gone
from support.waiting import eventually

ASKING = """
import json, os, sys, urllib.request as http
task = json.load(sys.stdin)
body = json.dumps({"messages": [{"role": "user", "content": str(task)}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
answer = json.load(http.urlopen(http.Request(url, body, headers)))
print("chatter\\n" * 50_000)
"""


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [
        ("print(len(answer['choices'][0]['message']['content']) / 4)", 0.5),
        ("print(json.dumps({'one': 1, 'two': 2}))", 3.0),
        ("sys.exit('no luck')", "exited with status 1: no luck"),
        ("pass", "its last line must be its reward"),
    ],
)
def test_a_command_gets_its_task_and_its_endpoint_and_prints_its_reward(ending, outcome):
    (episode,) = play_all([None], ["Hi"], command=[sys.executable, "-c", ASKING + ending])
    assert episode.reward == outcome if isinstance(outcome, float) else outcome in episode.error
    assert episode.messages[0]["content"] == "{'agent': 0}"


def start_script(script, folder):
    """It starts a child that ignores SIGTERM, and writes that one's pid."""
    child = '(trap \'\' TERM; exec sleep 600) & echo $! > "$0.new"; mv "$0.new" "$0"'
    return run_command(
        ("sh", "-c", f"{child}; {script}", str(folder / "pid")), Task({}), Endpoint("", "", "")
    )


def assert_ends(folder):
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((folder / "pid").read_text()))
        eventually(lambda: is_gone(child))


def test_a_child_that_holds_the_output_neither_delays_the_reward_nor_outlives_it(tmp_path):
    assert asyncio.run(start_script("echo 0.5", tmp_path)) == 0.5
    assert_ends(tmp_path)


def test_a_command_that_never_returns_is_asked_to_end_and_then_killed_with_its_children(tmp_path):
    async def main():
        running = asyncio.create_task(
            start_script('trap \'touch "$0.asked"\' TERM; touch "$0.up"; wait', tmp_path)
        )
        await asyncio.to_thread(eventually, (tmp_path / "pid.up").exists)
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(main())
    assert (tmp_path / "pid.asked").exists()
    assert_ends(tmp_path)


def test_a_command_ends_when_its_worker_is_killed(tmp_path):
    code = "import asyncio, sys; from freewheel.envs.agent_command import *; "
    code += "asyncio.run(run_command(tuple(sys.argv[1:]), Task({}), Endpoint('', '', '')))"
    script = 'sleep 600 & echo $! > "$0"; kill -KILL $PPID; wait'
    assert subprocess.run([sys.executable, "-c", code, "sh", "-c", script, tmp_path / "pid"]).returncode == -9
    assert_ends(tmp_path)
