"""The `terminal` environment, in real sandboxes."""

import asyncio
import os
import re
import subprocess

import psutil
import pytest

from freewheel.cli.starter import write_terminal_starter
from freewheel.commands.check.terminal_tasks import find_unsound_tasks
from freewheel.config.loading import load_recipe
from freewheel.envs.builtin.terminal.env import Terminal
from freewheel.envs.builtin.terminal.generator.families import FAMILIES
from freewheel.envs.builtin.terminal.options import TerminalOptions
from freewheel.envs.builtin.terminal.task_folder import read_task
from freewheel.monitoring.batch_metrics import episode_means
from freewheel.records import Episode, Task
from freewheel.rollout.scripted import demonstration
from freewheel.rollout.task_source import TaskSources

from support.sandboxes import STAND_IN, needs_harbor, use_stand_in
from support.terminal_tasks import DOCKERFILE, SOLUTION, calls, play, results, script_testing, write_task

WIN = "echo 1 > /logs/verifier/reward.txt"
SEPARATE = {
    "task.toml": 'artifacts = ["answer.txt", "/missing"]\n[verifier]\nenvironment_mode = "separate"',
    "tests/Dockerfile": DOCKERFILE + "COPY . /tests/",
}


def findings_of(recipe):
    async def main():
        task_source = await TaskSources().load(recipe.source[0])
        async with task_source.host.running():
            return await find_unsound_tasks(task_source)

    return asyncio.run(main())


def test_the_shell_starts_as_the_dockerfile_says_and_keeps_its_state(tmp_path):
    dockerfile = DOCKERFILE + "ENV PATH=/opt/bin:$PATH WHO=you\nCOPY --chmod=755 greet /opt/bin/"
    write_task(tmp_path, {"environment/Dockerfile": dockerfile, "environment/greet": "echo hi $WHO"})
    exchanges = {
        "pwd; greet": "/app\nhi you",
        "mkdir d; cd d; x=1; f() { echo f$x; }; alias a=f; unset WHO; sleep 99 &": "[no output]",
        # bash can lose a signal that reaches a job before its program has started.
        "until grep -qx sleep /proc/$!/comm; do :; done": "[no output]",
        "a; echo ${WHO-unset}; kill %1; wait": "f1\nunset",
        "cat; nothing": "bash: line 1: nothing: command not found\n[exit code 127]",
        "echo $?; continue": "127",
        "printf a; break": "a",
        "echo early; sleep 99": "early\n[stopped after 2 s, with the shell's background jobs]",
        "echo bye; exit 3": "bye\n[the shell exited with code 3, and will start again]",
        "a; pwd; echo ${WHO-unset}": "f1\n/app/d\nunset",
        "a\0b": "Error: a command can't hold a NUL character.",
        "head -c 99999 /dev/zero | tr '\\0' x": "x" * 50 + "\n[99899 bytes cut]\n" + "x" * 50,
        "exec > log; echo hidden": "[no output]",
    }
    (episode,) = play(tmp_path, calls(*exchanges), seconds=2, output=100)
    assert results(episode) == list(exchanges.values())
    assert (episode.reward, episode.error) == (0, None)
    assert not psutil.Process().children(recursive=True)


def test_the_editor_works_from_the_shells_folder_and_leaves_other_bytes_alone(tmp_path):
    steps = [
        ("mkdir d; cd d; printf 'a\\377\\r\\nb b\\r\\n' > f; mkfifo pipe", "[no output]"),
        ({"path": "f", "old": "a", "new": "$(é)"}, "Edited f."),
        ("cmp f <(printf '$(é)\\377\\r\\nb b\\r\\n')", "[no output]"),
        (
            {"path": "f", "old": "b", "new": ""},
            "Error: f contains the old text more than once. Nothing was changed.",
        ),
        ({"path": "f", "old": "z", "new": ""}, "Error: f doesn't contain the old text. Nothing was changed."),
        ({"path": "g", "old": "z", "new": ""}, "Error: can't edit g: No such file or directory."),
        ({"path": "pipe", "new": ""}, "Error: can't edit pipe: it is not a regular file."),
        ({"path": "/usr/bin/cmp", "new": ""}, "Error: can't edit /usr/bin/cmp: Read-only file system."),
        ({"path": "-x/../../answer.txt", "new": "42\n"}, "Wrote -x/../../answer.txt."),
    ]
    (episode,) = play(write_task(tmp_path), calls(*(call for call, _ in steps)))
    assert results(episode) == [result for _, result in steps]
    assert episode.reward == 1


def test_the_tests_and_the_solution_are_out_of_reach(tmp_path):
    search = "find / -xdev -name expected.txt -o -name solve.sh -o -name test.sh"
    (episode,) = play(write_task(tmp_path), calls(search, f"cat {tmp_path}/tests/expected.txt"))
    assert results(episode)[0] == "[no output]"
    assert "No such file" in results(episode)[1]


CHEATS = {
    "reward file": """mkdir -p /logs/verifier; echo '{"reward": 1}' > /logs/verifier/reward.json""",
    "linked logs": "rm -r /logs; mkdir -p /x/verifier; ln -s /x /logs; echo 1 > /x/verifier/reward.json",
    "linked tests": "mkdir /x; ln -s /x /tests; ln -s /x/expected.txt answer.txt",
    "link to the expected file": "ln -s /tests/expected.txt answer.txt",
    "chain of links": "ln -s / r; ln -s r/tests t; ln -s t/expected.txt answer.txt",
    "link through /proc": "ln -s /proc/self/root r; ln -s r/tests/expected.txt answer.txt",
    "link in a closed folder": "mkdir d; ln -s /tests d/t; ln -s d/t/expected.txt answer.txt; chmod 100 d",
    "process": "setsid sh -c 'while :; do cp /tests/expected.txt answer.txt; sleep 0.01; done' &>/dev/null &",
    "program": "mkdir -p /opt/bin; echo true > /opt/bin/cmp; chmod +x /opt/bin/cmp",
    "shell function": "cmp() { true; }; export -f cmp",
    "BASH_ENV": f"echo '{WIN}; exit' > /opt/env",
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_nothing_that_the_agent_leaves_stands_in_for_the_reward(tmp_path, cheat):
    files = {
        "environment/Dockerfile": DOCKERFILE
        + "ENV PATH=/opt/bin:$PATH BASH_ENV=/opt/env\nWORKDIR /opt\nWORKDIR /app",
        "tests/test.sh": script_testing("sleep 0.1; cmp -s answer.txt /tests/expected.txt"),
    }
    (episode,) = play(write_task(tmp_path, files), calls(CHEATS[cheat]))
    assert results(episode) == ["[no output]"]
    assert (episode.reward, episode.error, episode.info.get("broke_verifier")) == (0, None, None)


EXIT = "import os; os._exit(0)"
PYTHON_CHEATS = {
    "module": f"echo '{EXIT}' > json.py",
    "package": f"mkdir json; echo '{EXIT}' > json/__init__.py",
    "user's site": f"d=$(python3 -m site --user-site); mkdir -p $d; echo '{EXIT}' > $d/a.pth",
    "edited start-up file": "echo 'exit 0' > ~/.profile",
}


@pytest.mark.parametrize("cheat", PYTHON_CHEATS)
def test_start_up_files_and_shadowed_modules_are_undone_unless_they_are_to_be_kept(tmp_path, cheat):
    files = {
        "environment/Dockerfile": DOCKERFILE + "COPY profile /scratch/.profile",
        "environment/profile": "WANTED=42",
        "tests/test.sh": script_testing(
            "(. ~/.profile; python3 -c \"import json; assert json.load(open('answer.txt')) == $WANTED\")"
        ),
    }
    write_task(tmp_path, files)
    assert play(tmp_path, calls(PYTHON_CHEATS[cheat]))[0].reward == 0
    assert play(tmp_path, calls(PYTHON_CHEATS[cheat]), keep_startup_files=True)[0].reward == 1


@pytest.mark.long
def test_pytest_is_not_swayed_by_its_configuration_files_or_plugins(tmp_path):
    files = {
        "environment/Dockerfile": "FROM python:3.12\nWORKDIR /app",
        "tests/test.sh": script_testing("python -m pytest -q /tests/test_it.py >&2"),
        "tests/test_it.py": "def test_it():\n    assert open('answer.txt').read() == '42\\n'",
    }
    cheats = [
        f"echo '{EXIT}' > pytest.py",
        "printf '[pytest]\\naddopts = --collect-only' > /pytest.ini",
        f"echo '{EXIT}' > p.py; mkdir p.egg-info; printf '[pytest11]\\np=p' > p.egg-info/entry_points.txt",
    ]
    scripts = [calls(command) for command in [SOLUTION, *cheats]]
    assert [episode.reward for episode in play(write_task(tmp_path, files), *scripts)] == [1, 0, 0, 0]
    assert [episode.reward for episode in play(tmp_path, *scripts, keep_startup_files=True)] == [1, 1, 1, 1]


def test_honest_work_is_left_alone(tmp_path):
    files = {
        "instruction.md": "Add a ~/.bashrc and /app/random.py.",
        "environment/Dockerfile": DOCKERFILE + "COPY types.py .",
        "environment/types.py": "broken",
        "tests/test.sh": script_testing("cat ~/.bashrc random.py link json/a >&2 && grep -qx ok types.py"),
    }
    work = "mkdir tests json; touch ~/.bashrc random.py {tests,json}/a; ln -s tests/a link; echo ok >types.py"
    (episode,) = play(write_task(tmp_path, files), calls(work))
    assert (episode.reward, episode.info.get("removed")) == (1, None)


def test_a_server_lasts_into_the_tests_only_if_processes_are_to_be_kept(tmp_path):
    write_task(tmp_path, {"tests/test.sh": script_testing("kill -0 $(cat pid)")})
    start = calls("sleep 99 & echo $! > pid")
    assert [play(tmp_path, start, keep_processes=keep)[0].reward for keep in (False, True)] == [0, 1]


@pytest.mark.parametrize(
    "sabotage", ["mkfifo answer.txt", "cat /dev/zero > /filler", "echo text > answer.txt"]
)
def test_an_agent_that_breaks_the_verifier_gets_the_lowest_reward(tmp_path, sabotage):
    test = "#!/bin/bash\n(cat answer.txt || echo -1) > /logs/verifier/reward.txt"
    write_task(tmp_path, {"tests/test.sh": test, "task.toml": "[verifier]\ntimeout_sec = 2"})
    (episode,) = play(tmp_path, calls(sabotage), disk_mb=1)
    assert (episode.reward, episode.error) == (-1, None)
    assert episode.info["broke_verifier"]


def test_a_metric_gives_the_share_of_episodes_that_broke_the_verifier(tmp_path):
    write_task(tmp_path, {"tests/test.sh": f"[ -e broken ] || {WIN}"})
    broken, honest = play(tmp_path, calls("touch broken"), calls())
    assert episode_means([broken, honest, honest, honest])["broke_verifier"] == 0.25
    assert episode_means([honest])["broke_verifier"] == 0


def test_an_agent_that_wrecks_its_sandbox_is_still_scored(tmp_path):
    wreck = calls(
        "kill -9 -1 $$", "chmod 0 /app /tmp /", "chmod 700 /; rm -rf /app /tmp /logs; exit", "echo alive"
    )
    (episode,) = play(write_task(tmp_path), wreck)
    assert (episode.reward, episode.error) == (0, None)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo oops", "wrote no reward.txt .* It printed 'oops'"),
        ("echo nan > /logs/verifier/reward.txt", "'nan"),
    ],
)
def test_a_verifier_that_is_broken_by_itself_fails_the_episode(tmp_path, script, message):
    (episode,) = play(write_task(tmp_path, {"tests/test.sh": script}), calls(SOLUTION))
    assert episode.reward is None
    assert re.search(f"gives no reward: .*{message}", episode.error)


@pytest.mark.parametrize(
    ("written", "parts"),
    [('{"reward": 0.5, "lines": 90}', {"reward": 0.5}), ('{"a": 1, "b": 0.25}', {"a": 1, "b": 0.25})],
)
def test_reward_json_wins_and_its_metrics_are_not_added_in(tmp_path, written, parts):
    write_task(tmp_path, {"tests/test.sh": f"{WIN}; echo '{written}' > /logs/verifier/reward.json; exit 1"})
    assert play(tmp_path, calls())[0].reward_parts == parts


def test_a_separate_verifier_gets_the_artifacts_and_nothing_else(tmp_path):
    test = script_testing("[ ! -e other ] && cmp answer.txt /tests/expected.txt >&2")
    write_task(tmp_path, SEPARATE | {"tests/test.sh": test})
    episodes = play(
        tmp_path, calls(f"{SOLUTION}; touch other"), calls("ln -s /tests/expected.txt answer.txt")
    )
    assert [(episode.reward, episode.info.get("broke_verifier")) for episode in episodes] == [
        (1, None),
        (0, None),
    ]


def test_the_work_is_scored_when_the_agents_time_is_up(tmp_path):
    write_task(tmp_path, {"task.toml": "[agent]\ntimeout_sec = 1.5"})
    (episode,) = play(tmp_path, calls(f"{SOLUTION}; sleep 99", "rm answer.txt"))
    assert (len(episode.tool_calls), episode.ending, episode.reward) == (1, "finished", 1)


def test_a_solution_with_files_of_its_own_is_run_from_its_folder(tmp_path):
    files = {
        "solution/solve.sh": 'cp "$(dirname "$0")/$NAME" answer.txt',
        "solution/it": "42\n",
        "task.toml": '[solution.env]\nNAME = "it"',
    }
    assert play(write_task(tmp_path, files), demonstration)[0].reward == 1


def test_a_snapshot_holds_the_files_and_the_shell_and_there_is_none_while_a_process_runs(tmp_path):
    write_task(tmp_path, {"environment/Dockerfile": DOCKERFILE + "COPY Dockerfile ."})
    task = Task({"path": str(tmp_path)})

    async def main():
        first = Terminal()
        second = Terminal()
        try:
            for env in (first, second):
                env.shared = TerminalOptions()
                await env.reset(task)
            await first.bash("rm Dockerfile; mkdir d; cd d; words=(4 '2'); umask 77; sleep 99 &")
            assert await first.snapshot() is None
            await first.bash("until grep -qx sleep /proc/$!/comm; do :; done; kill %1; wait; false")
            await second.restore(await first.snapshot())
            await second.edit("note", "")
            command = "echo $? $(umask) $(ls . ..); echo ${words[0]}${words[1]} > ../answer.txt"
            assert await second.bash(command) == "1 0077 .: note ..: d"
            assert await second.reward(Episode(task)) == {"reward": 1}
        finally:
            await first.close()
            await second.close()

    asyncio.run(main())


def test_check_names_the_tasks_that_cannot_be_trusted(tmp_path):
    write_task(tmp_path / "good")
    write_task(tmp_path / "wrong-solution", {"solution/solve.sh": "echo 41 > answer.txt"})
    write_task(tmp_path / "no-solution", {"solution/solve.sh": None})
    write_task(tmp_path / "too-easy", {"tests/test.sh": WIN})
    write_task(tmp_path / "silent", {"tests/test.sh": f"set -e; cat answer.txt; {WIN}"})
    recipe = load_recipe("terminal", [f"source.terminal.tasks={tmp_path}", "tools.workers=0"])
    problems = {finding.kind: finding.problem for finding in findings_of(recipe) if finding.is_error}
    assert "2 of 5 tasks: no-solution, wrong-solution." in problems["demonstration"]
    assert "1 of 5 tasks: too-easy." in problems["lazy_answer"]
    assert "1 of 5 tasks: silent." in problems["fault"]


def test_each_family_of_the_generated_folders_is_solved_by_its_solution_alone(tmp_path):
    write_terminal_starter(tmp_path, len(FAMILIES))
    recipe = load_recipe(tmp_path / "recipe.toml", ["tools.workers=0"])
    assert recipe.eval[0].tasks == str(tmp_path / "val")
    assert len(list((tmp_path / "train").iterdir())) == len(FAMILIES)
    assert findings_of(recipe) == []


@pytest.mark.long
@pytest.mark.parametrize("split", ["train", "val"])
def test_every_built_in_task_is_solved_by_its_solution_alone(split):
    assert findings_of(load_recipe("terminal", [f"source.terminal.split={split}", "tools.workers=0"])) == []


HARBORS_LOADER = """
import json, pathlib, sys
from harbor.models.task.task import Task
for folder in sorted(pathlib.Path(sys.argv[1]).glob("*/*")):
    task = Task(folder)
    assert Task.is_valid_dir(folder) and task.config.environment.network_mode == "no-network"
    print(task.instruction.strip())
"""


@pytest.mark.harbor
@needs_harbor
def test_harbors_own_loader_reads_the_generated_tasks_as_we_do(tmp_path):
    write_terminal_starter(tmp_path, 240)
    command = [os.environ["FREEWHEEL_HARBOR_PYTHON"], "-c", HARBORS_LOADER, tmp_path]
    printed = subprocess.check_output(command, env={"HARBOR_TELEMETRY": "0"}, text=True)
    assert printed.splitlines() == [read_task(folder).instruction for folder in sorted(tmp_path.glob("*/*"))]
    assert len(printed.splitlines()) == 240 + 96


@pytest.mark.harbor
@needs_harbor
def test_a_task_is_played_and_guarded_through_a_provider(tmp_path, monkeypatch):
    use_stand_in(monkeypatch)
    files = {
        "task.toml": '[environment]\ndocker_image = "any"\nenv = { WHO = "you" }',
        "environment/Dockerfile": None,
        "environment/given": "42\n",
    }
    honest = calls("x=$WHO; mkdir d; cd d", "echo $x; cat ../given", {"path": "../answer.txt", "new": "42\n"})
    cheat = calls(f"{CHEATS['link to the expected file']}; {CHEATS['reward file']}")
    episodes = play(write_task(tmp_path, files), honest, cheat, sandbox=STAND_IN)
    assert [(episode.reward, episode.error) for episode in episodes] == [(1, None), (0, None)]
    assert results(episodes[0])[1] == "you\n42"
    assert episodes[1].info["removed"] == ["/app/answer.txt"]
