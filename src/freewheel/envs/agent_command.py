"""Runs an agent that is a program, and leaves nothing of it behind."""

import asyncio
import json
import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, cast

from freewheel.gateway.endpoint import Endpoint
from freewheel.records import Task

BASIC_VARIABLES = "PATH HOME USER LOGNAME SHELL TERM TMPDIR TZ LANG LC_ALL LC_CTYPE no_proxy NO_PROXY".split()
"""What any program needs. A model may have a command print its environment, so it gets no more."""
KEPT_BYTES, SHOWN_CHARACTERS = 2**16, 300
GRACE_SECONDS = 2.0
STDIN, STDOUT, STDERR = range(3)
# Its input ends if this process dies, however that happens.
GUARD = ("/bin/sh", "-c", "trap '' TERM; read _; kill -KILL 0")


async def run_command(
    command: tuple[str, ...], task: Task, endpoint: Endpoint, passed: tuple[str, ...] = ()
) -> Any:
    """The last line that it prints is its reward. `passed` names the variables that the recipe gives it."""
    variables = {"BASE_URL": endpoint.base_url, "API_KEY": endpoint.api_key, "MODEL": endpoint.model}
    environment = {name: os.environ[name] for name in (*BASIC_VARIABLES, *passed) if name in os.environ}
    environment |= {f"OPENAI_{name}": value for name, value in variables.items()}
    transport = None
    try:
        async with _process_group() as group:
            transport, child = await asyncio.get_running_loop().subprocess_exec(
                _Child, *command, env=environment, process_group=group
            )
            try:
                stdin = cast(asyncio.WriteTransport, transport.get_pipe_transport(STDIN))
                stdin.write(json.dumps(dict(task)).encode() + b"\n")
                stdin.close()
                await child.has_exited.wait()
            finally:
                _signal(group, signal.SIGTERM)
                await _wait_briefly(child.has_exited)
        await _wait_briefly(child.is_drained)
    finally:
        if transport:
            transport.close()
    if status := transport.get_returncode():
        raise RuntimeError(f"it exited with status {status}: {child.last_line(STDERR)[:SHOWN_CHARACTERS]}")
    try:
        return json.loads(printed := child.last_line(STDOUT))
    except ValueError:
        problem = f"its last line must be its reward, as a number or a JSON object, and is {printed!r:.80}"
        raise RuntimeError(problem) from None


class _Child(asyncio.SubprocessProtocol):
    """Its exit and the end of its output are told apart, since what it started may hold the pipes."""

    def __init__(self) -> None:
        self.has_exited, self.is_drained = asyncio.Event(), asyncio.Event()
        self._tails = {STDOUT: b"", STDERR: b""}

    def last_line(self, fd: int) -> str:
        return self._tails[fd].decode(errors="replace").strip().rpartition("\n")[2]

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._tails[fd] = (self._tails[fd] + data)[-KEPT_BYTES:]

    def process_exited(self) -> None:
        self.has_exited.set()

    def connection_lost(self, error: Exception | None) -> None:
        self.is_drained.set()


@asynccontextmanager
async def _process_group() -> AsyncIterator[int]:
    guard = await asyncio.create_subprocess_exec(*GUARD, stdin=asyncio.subprocess.PIPE, process_group=0)
    try:
        yield guard.pid
    finally:
        _signal(guard.pid, signal.SIGKILL)
        await guard.wait()


def _signal(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


async def _wait_briefly(event: asyncio.Event) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(GRACE_SECONDS):
            await event.wait()
