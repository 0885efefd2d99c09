"""The `terminal` environment."""

import asyncio
import json
import re
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from pathlib import Path
from typing import Any

from freewheel.envs.agent_sandbox import SandboxedAgent
from freewheel.envs.builtin.terminal.editor import edit_file
from freewheel.envs.builtin.terminal.files import Copy
from freewheel.envs.builtin.terminal.needs import snapshot_obstacle
from freewheel.envs.builtin.terminal.options import TerminalOptions
from freewheel.envs.builtin.terminal.rows import generated_rows, task_of
from freewheel.envs.builtin.terminal.shell import Shell
from freewheel.envs.builtin.terminal.task_config import resolve_variables
from freewheel.envs.builtin.terminal.verifier import GuardedWorkspace, NoReward, verify_untouched
from freewheel.envs.builtin.terminal.workspace import MakeSandbox
from freewheel.envs.builtin.worked_example import worked_example
from freewheel.envs.env import Env, ToolError, tool
from freewheel.errors import InputError
from freewheel.records import Episode, Message, Task
from freewheel.sandbox.box import Sandbox
from freewheel.sandbox.options import BUBBLEWRAP
from freewheel.sandbox.process import SandboxError, SandboxLost

SYSTEM = "Do the user's task in a Linux shell. When it is done, say so briefly."
EXAMPLE = worked_example(
    "I need the lines of poem.md in reverse order, in a file named back.md.",
    [("bash", {"command": "tac poem.md > back.md"}, "[no output]")],
    "Done.",
)
UNLIMITED_SECONDS = 7 * 24 * 3600
"""The tools stop a slow call themselves, and a stuck one ends at `episode_timeout`."""
MAX_SNAPSHOT_BYTES = 2**26
MAX_INLINE_SOLUTION = 20_000
# Prints how many processes there are, and then the shared memory, which a snapshot leaves out.
LIVE_STATE = "shopt -s nullglob dotglob; set -- /proc/[0-9]*; echo $# /dev/shm/*"
USED_BYTES = "df --block-size=1 --output=used /"
OWN_PROCESSES = 2
"""The sandbox's first process, and the command that counts."""


class Terminal(Env):
    """Works on a Harbor task in a sandbox of the episode's own. The task's tests give the reward."""

    shared: TerminalOptions
    _guarded: GuardedWorkspace | None = None

    @classmethod
    def tasks(cls, split: str, options: dict[str, Any]) -> list[dict[str, Any]]:
        return generated_rows(split, TerminalOptions.model_validate(options))

    @classmethod
    async def setup(cls, options: dict[str, Any]) -> AsyncIterator[TerminalOptions]:
        """Refuses now, and not at the first episode, if there is no sandbox."""
        settings = TerminalOptions.model_validate(options)
        if settings.sandbox == BUBBLEWRAP:
            async with Sandbox():
                pass
        yield settings

    async def reset(self, task: Task) -> list[Message]:
        await self._open(task, Sandbox)
        return [
            {"role": "system", "content": SYSTEM},
            *(EXAMPLE if self.shared.example else []),
            {"role": "user", "content": self._task.instruction},
        ]

    @tool(timeout=UNLIMITED_SECONDS)
    async def bash(self, command: str) -> str:
        """Run a command. The shell keeps its directory and variables between calls."""
        if "\0" in command:
            raise ToolError("a command can't hold a NUL character.")
        return await self._timed(self._shell.run(command, min(self._call_seconds, self._seconds_left)))

    @tool(timeout=UNLIMITED_SECONDS)
    async def edit(self, path: str, new: str, old: str = "") -> str:
        """Replace the one occurrence of `old` in a file with `new`. Without `old`, write the whole file."""
        return await self._timed(edit_file(self._workspace, self._shell.cwd, path, old, new))

    async def run_agent(self, task: Task, agent: SandboxedAgent) -> None:
        """A command agent works in place of `reset` and the tools."""
        await self._open(task, agent.sandbox)
        workspace = self._workspace
        _check_hidden(self._task.path, workspace.sandbox)
        variables = dict(workspace.variables)
        if self.shared.sandbox == BUBBLEWRAP:  # the task's PATH would hide the Python that the agent runs on
            variables["PATH"] = f"{sys.prefix}/bin:{variables['PATH']}"
        await agent.run(
            workspace.sandbox,
            {"instruction": self._task.instruction},
            cwd=workspace.workdir,
            env=variables,
            user=workspace.agent_user,
            keep_processes=self.shared.keep_processes,
        )

    async def reward(self, episode: Episode) -> dict[str, float]:
        if self._guarded is None:
            raise InputError("a terminal episode can't be scored again, since its sandbox is gone")
        try:
            verdict = await self._guarded.verify()
        except NoReward as failure:
            await self._guarded.close()
            return await self._reward_without_verdict(failure)
        self.info["broke_verifier"] = None  # so that its metric is 0, and not missing
        self.info["verifier"] = verdict.output
        if verdict.removed:
            self.info["removed"] = verdict.removed[:100]
        if len(verdict.values) > 1:
            self.info["rewards"] = verdict.values
        return _as_parts(verdict.values)

    async def close(self) -> None:
        if self._guarded:
            await self._guarded.close()

    async def snapshot(self) -> bytes | None:
        """None unless files and the shell's saved state are all that the agent's calls have changed."""
        if snapshot_obstacle(self._task, self.shared) or not self._shell.is_state_saved:
            return None
        try:
            if not await self._is_worth_saving():
                return None
            files = await self._workspace.sandbox.save()
        except (OSError, SandboxError):
            return None  # the agent can cause these, and must not be able to fail its own episode
        header = json.dumps({"cwd": self._shell.cwd, "seconds_left": self._seconds_left})
        return header.encode() + b"\n" + files if len(files) <= MAX_SNAPSHOT_BYTES else None

    async def restore(self, state: bytes) -> None:
        header, _, files = state.partition(b"\n")
        await self._workspace.sandbox.load(files)
        self._shell.cwd = json.loads(header)["cwd"]
        self._seconds_left = json.loads(header)["seconds_left"]

    async def demonstrate(self, task: Task) -> AsyncGenerator[dict[str, Any] | str, str]:
        """Runs the task's solution. A script that needs no other file is typed in as the command."""
        if not self._task.solution_script.exists():
            raise InputError(f"{self._task.path} has no solution/solve.sh")
        self._call_seconds = self._seconds_left
        variables = resolve_variables(self._task.config.solution.env, self.shared.variables)
        script = self._task.solution_script.read_text(errors="replace")
        files = self._task.solution_files()
        has_other_files = len(files) > 2  # the folder and the script
        if has_other_files or variables or not _can_be_typed(script):
            command = "/solution/solve.sh"
            await self._workspace.copy([*files, Copy(self._task.solution_script.resolve(), command, 0o755)])
            self._shell.variables |= variables  # not in the command, which is stored
        else:
            command = re.sub(r"\A#!.*", "", script).strip()
        yield {"name": "bash", "arguments": {"command": command}}
        yield "Done."

    async def _open(self, task: Task, make_sandbox: MakeSandbox) -> None:
        self._task = task_of(task, self.shared)
        self._guarded = GuardedWorkspace(self._task, self.shared, make_sandbox=make_sandbox)
        self._workspace = self._guarded.workspace
        await self._guarded.open()
        self._shell = Shell(self._workspace)
        self._call_seconds = self.shared.seconds
        self._seconds_left = self._task.config.agent.timeout_sec or float(UNLIMITED_SECONDS)

    async def _is_worth_saving(self) -> bool:
        """The size is looked at first, or each turn would copy a full disk only to drop it."""
        result = await self._workspace.sandbox.exec(f"{LIVE_STATE}; {USED_BYTES}", cwd="/")
        if result.exit_code:
            return False
        live, *_, used = result.stdout.splitlines()
        return live == str(OWN_PROCESSES + self._shell.is_running) and int(used) <= MAX_SNAPSHOT_BYTES

    async def _timed(self, call: Awaitable[str]) -> str:
        """Only the time in calls counts, since the time that a turn takes to sample depends on the load."""
        clock = asyncio.get_running_loop().time  # which stands still while the worker is paused
        started = clock()
        try:
            return await call
        except SandboxLost:
            raise
        except SandboxError as error:
            self.finish()  # `reward` finds out whose fault that is
            raise ToolError(f"{error}.") from None
        finally:
            self._seconds_left -= clock() - started
            if self._seconds_left <= 0:
                self.finish()

    async def _reward_without_verdict(self, failure: NoReward) -> dict[str, float]:
        """A failed episode isn't trained on, so an agent would learn to break the verifier when it is losing.

        If the verifier works on an untouched sandbox, it was the agent that broke it.
        """
        try:
            untouched = await verify_untouched(self._task, self.shared)
        except NoReward as error:
            raise InputError(f"the verifier of {self._task.path} gives no reward: {error}") from None
        self.info["broke_verifier"] = str(failure)
        return {name: min(value, 0.0) for name, value in _as_parts(untouched.values).items()}


def _check_hidden(task: Path, sandbox: Sandbox) -> None:
    """A source's `sandbox.read_only` may list a project's folder, with the tasks in it."""
    for shown in sandbox.options.read_only.values():
        for secret in ((task / "tests").resolve(), (task / "solution").resolve()):
            if secret.is_relative_to(shown) or shown.is_relative_to(secret):
                raise InputError(
                    f"sandbox.read_only lists {shown}, so the agent could read {secret}. "
                    "Move the agent's files to a folder of their own, and list that"
                )


def _as_parts(values: dict[str, float]) -> dict[str, float]:
    """Beside a value named `reward`, the others are only metrics, and adding them in would be wrong."""
    return {"reward": values["reward"]} if "reward" in values else values


def _can_be_typed(script: str) -> bool:
    is_for_bash = re.match(r"(?!#!)|#!\s*/(usr/)?bin/(env +)?(ba)?sh *\n", script)
    knows_its_path = re.search(r"\$\{?0|BASH_SOURCE|/solution|\0|\ufffd", script)
    return bool(is_for_bash) and not knows_its_path and len(script) <= MAX_INLINE_SOLUTION
