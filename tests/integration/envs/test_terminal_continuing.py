"""A terminal episode across a lost worker and a resume, and under `freewheel branch`."""

import asyncio
import os
import signal
from contextlib import closing, nullcontext

import pytest

import freewheel as fw
from freewheel.chat.formats.hermes import format_call
from freewheel.commands.branch.rebuild import rebuild
from freewheel.commands.branch.run import plan_branches, sample_branches
from freewheel.config.sections.rollout import SamplingSettings
from freewheel.engines.protocol import Completion
from freewheel.engines.router import Router
from freewheel.envs.builtin.terminal import env as terminal
from freewheel.envs.builtin.terminal.options import TerminalOptions
from freewheel.playing.turn_logs import TurnLogs
from freewheel.rollout.runner import RolloutRunner
from freewheel.store.continuation.turn_logs import TurnLogFile

from support.chats import ScriptedEngine, encode, make_renderer
from support.runs import needs_sandbox, write_recipe
from support.sleepers import kill_the_sleeping_sandbox, sleepers
from support.stored_runs import StoredRun
from support.task_sources import with_sources
from support.terminal_tasks import SOLUTION, results, write_task
from support.waiting import until

pytestmark = needs_sandbox

RENDERER = make_renderer()
BEFORE = ["mkdir d; cd d; x=4; echo once >> log", "f() { echo $x$1; }; echo twice >> log"]
AFTER = "cat log; f 2 > ../answer.txt"


def saying(*commands):
    turns = [format_call("bash", {"command": command}) for command in commands]
    return Router([ScriptedEngine([*turns, "Done."], RENDERER.end_of_turn)])


def with_runner(folder, work, *overrides, files=None):
    write_task(folder / "task", files)
    limits = {"max_turn_tokens": 500, "max_episode_tokens": 9999}
    recipe = write_recipe(folder, source={"env": "terminal", "tasks": "task"}, rollout=limits)

    async def scenario(task_source):
        runner = RolloutRunner(task_source, RENDERER, 10**6, SamplingSettings())
        return await work(runner, task_source.tasks[0])

    return with_sources(recipe, scenario, *overrides)


async def kill_the_sleepers_worker():
    await until(sleepers)
    (sleeper,) = sleepers()
    outermost_bwrap = [parent for parent in sleeper.parents() if parent.name() == "bwrap"][-1]
    os.kill(outermost_bwrap.ppid(), signal.SIGKILL)
    await until(lambda: not sleeper.is_running())


@pytest.mark.long
def test_it_goes_on_after_a_lost_worker_without_the_command_that_was_running(tmp_path):
    async def work(runner, task):
        episode = fw.Episode(task)
        router = saying(*BEFORE, "echo lost >> log; x=0; sleep 30", AFTER)
        await asyncio.gather(runner.play(episode, router), kill_the_sleepers_worker())
        return episode

    episode = with_runner(tmp_path, work, "tools.workers=1")
    assert (episode.error, episode.reward, episode.continued, episode.restarts) == (None, 1, [2], 0)
    assert results(episode)[2:] == ["once\ntwice"]


@pytest.mark.long
def test_it_goes_on_after_a_worker_is_lost_in_the_verifier(tmp_path):
    test = "[ -e fast ] || sleep 30; cat answer.txt > /logs/verifier/reward.txt"

    async def work(runner, task):
        episode = fw.Episode(task)
        turns = [format_call("bash", {"command": command}) for command in (SOLUTION, "touch fast")]
        engine = ScriptedEngine([turns[0], "Done.", turns[1], "Done."], RENDERER.end_of_turn)
        await asyncio.gather(runner.play(episode, Router([engine])), kill_the_sleepers_worker())
        return episode

    episode = with_runner(tmp_path, work, "tools.workers=1", files={"tests/test.sh": test})
    assert (episode.error, episode.reward, episode.continued) == (None, 42, [1])


@pytest.mark.parametrize(
    ("commands", "test"),
    [
        ([SOLUTION, "sleep 30"], "echo 1"),
        ([SOLUTION], "[ -e answer.txt ] && sleep 30; echo 0"),
    ],
    ids=["in a call", "in the verifier"],
)
def test_a_sandbox_that_is_killed_from_outside_fails_its_episode(tmp_path, commands, test):
    async def work(runner, task):
        episode = fw.Episode(task)
        await asyncio.gather(runner.play(episode, saying(*commands)), kill_the_sleeping_sandbox())
        return episode

    files = {"tests/test.sh": f"{test} > /logs/verifier/reward.txt"}
    episode = with_runner(tmp_path, work, "tools.workers=0", files=files)
    assert (episode.reward, episode.exceeded) == (None, None)
    assert "the sandbox was ended from outside" in episode.error


def test_it_goes_on_from_the_file_that_a_stopped_run_left(tmp_path):
    async def stopped(runner, task):
        with closing(TurnLogFile(tmp_path / "turns.db")) as file:
            log = TurnLogs(file, None).log_for(0, "toy")
            log.has_time = lambda: True
            playing = asyncio.create_task(runner.play(fw.Episode(task), saying(*BEFORE, "sleep 30"), log=log))
            await until(sleepers)
            playing.cancel()
            await asyncio.wait([playing])

    async def resumed(runner, task):
        with closing(TurnLogFile(tmp_path / "turns.db")) as file:
            logs = TurnLogs(file, None)
            log = logs.log_for(0, "toy", logs.stored()[0])
            assert runner.can_continue(log)
            episode = fw.Episode(task)
            await runner.play(episode, saying(AFTER), log=log)
        return episode

    with_runner(tmp_path, stopped)
    episode = with_runner(tmp_path, resumed)
    assert (episode.error, episode.reward, episode.continued) == (None, 1, [2])
    assert results(episode)[2:] == ["once\ntwice"]


def test_files_that_are_too_large_for_a_snapshot_are_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(terminal, "MAX_SNAPSHOT_BYTES", 2**20)

    async def main():
        env = terminal.Terminal()
        env.shared = TerminalOptions()
        try:
            await env.reset(fw.Task({"path": str(write_task(tmp_path))}))
            await env.bash("head -c 500K /dev/zero > small")
            assert await env.snapshot()
            await env.bash("head -c 2M /dev/zero > large")
            monkeypatch.delattr(fw.Sandbox, "save")
            assert await env.snapshot() is None
        finally:
            await env.close()

    asyncio.run(main())


class StopsAtOnce:
    """So each sample's reward is that of the files which it began with."""

    def episode(self, key):
        return nullcontext()

    async def generate(self, key, request):
        tokens = [*encode("Done."), RENDERER.end_of_turn]
        return Completion(tokens, [0.0] * len(tokens), [0] * len(tokens), "stop")


def test_branch_samples_from_the_files_of_each_turn(tmp_path):
    job = "sleep 30 & until grep -qx sleep /proc/$!/comm; do :; done"  # before that, bash can lose a signal
    commands = ["date +%s%N", SOLUTION, job, "kill %1; wait; rm answer.txt"]

    async def work(runner, task):
        stored = fw.Episode(task)
        await runner.play(stored, saying(*commands))
        strict = await rebuild(runner, stored)
        assert list(strict.snapshots) == [1] and "--allow-differences" in strict.obstacle
        rebuilt = await rebuild(runner, stored, allows_differences=True)
        assert rebuilt.differing == [1]
        outcomes = await sample_branches(runner, StopsAtOnce(), stored, rebuilt, range(1, 9), 1, 4)
        return {turn: sample.reward for turn, (sample,) in outcomes.items()}, rebuilt.obstacle

    rewards, obstacle = with_runner(tmp_path, work)
    assert rewards == {1: 0, 2: 0, 3: 1, 5: 0}
    assert "`snapshot` returned None" in obstacle


def test_branch_does_not_repeat_commands_that_had_the_network(tmp_path):
    run = StoredRun(tmp_path / "run", "source.terminal.options.network=true", recipe="terminal")
    (episode,) = run.group(0.0)
    episode.task = fw.Task({"path": str(write_task(tmp_path / "task"))})
    run.step([episode])
    with pytest.raises(fw.InputError, match="since its commands reach the network"):
        plan_branches(run.end().path, episode.id, None, None, ())
