"""A Python interpreter that keeps its variables between calls, inside bubblewrap."""

import asyncio
import json
import os
import secrets
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from freewheel.config.call_limits import CALL_SECONDS
from freewheel.errors import InputError
from freewheel.runtime.process_tree import kill_group
from freewheel.sandbox.bubblewrap import NO_SANDBOX_ADVICE, SCRATCH, bubblewrap_command

KERNEL = Path(__file__).with_name("kernel.py")
START_SECONDS = 20
MB = 2**20
ENVIRONMENT = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}


class SandboxOptions(BaseModel):
    """The limits on the code. An environment's options can inherit them."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    sandbox: Literal["bubblewrap", "none"] = "bubblewrap"
    seconds: float = Field(default=CALL_SECONDS, gt=0)
    memory_mb: int = Field(default=1024, ge=64)
    """The memory limit of each process."""
    processes: int = Field(default=8, ge=1)
    scratch_mb: int = Field(default=64, ge=1)
    output: int = Field(default=4000, ge=1)
    """Bytes."""


class InterpreterEnded(Exception):
    """The code ran for too long, or ended its own process. The message is written for the model."""


class Interpreter:
    """One episode's Python process. It starts on first use, and again after code that ended it."""

    def __init__(self, options: SandboxOptions) -> None:
        self._options = options
        self._process: asyncio.subprocess.Process | None = None
        self._scratch: str | None = None

    async def run(self, code: str) -> str:
        """What the code printed, an exception included. Raises InterpreterEnded."""
        if self._process is None:
            await self._start()
        try:
            async with asyncio.timeout(self._options.seconds):
                return await self._execute(code)
        except TimeoutError:
            problem = f"the code ran for over {self._options.seconds:g} s"
        except EOFError:
            problem = "the code ended the interpreter"
        await self.close()
        raise InterpreterEnded(f"{problem}. Its variables and files are gone.")

    async def close(self) -> None:
        process = self._process
        if process:
            self._process = None
            kill_group(process.pid)
            with suppress(TimeoutError):  # with no sandbox, a process that left the group may hold the pipe
                await asyncio.wait_for(process.communicate(), 1)
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch = None

    async def _start(self) -> None:
        if self._options.sandbox == "none":
            self._scratch = tempfile.mkdtemp(prefix="freewheel-")
            command = []
        else:
            command = bubblewrap_command(self._options.scratch_mb * MB)
        command += [sys.executable, "-s", "-u", "-c", KERNEL.read_text(), json.dumps(_limits(self._options))]
        home = self._scratch or SCRATCH
        self._process = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env=ENVIRONMENT | {"HOME": home, "TMPDIR": home},
            cwd=self._scratch,
            start_new_session=True,
        )
        try:
            await asyncio.wait_for(self._execute(""), START_SECONDS)
        except (EOFError, TimeoutError) as error:
            await self.close()
            reason = str(error).strip() or "it did not answer"
            message = f"the sandbox can't start ({reason}). Allow it namespaces, {NO_SANDBOX_ADVICE}"
            raise InputError(message) from None

    async def _execute(self, code: str) -> str:
        assert self._process and self._process.stdin and self._process.stdout
        end_mark = secrets.token_hex(16)
        self._process.stdin.write(json.dumps([code, end_mark]).encode() + b"\n")
        output = await _read_output(self._process.stdout, end_mark.encode(), self._options.output)
        return output.decode(errors="replace").rstrip("\n")


async def check_sandbox(options: SandboxOptions) -> None:
    """Raises InputError if no interpreter can start, so that a run stops before its first episode."""
    interpreter = Interpreter(options)
    await interpreter.run("")
    await interpreter.close()


def _limits(options: SandboxOptions) -> dict[str, int]:
    """The resource limits that kernel.py puts on itself."""
    limits = {"RLIMIT_AS": options.memory_mb * MB, "RLIMIT_FSIZE": options.scratch_mb * MB, "RLIMIT_CORE": 0}
    if options.sandbox == "none":
        return limits
    if os.geteuid():
        limits["RLIMIT_NPROC"] = options.processes + 1  # bubblewrap's own first process counts too
    else:
        # The limit on processes doesn't hold for root, and all of one user's processes share it.
        limits["RLIMIT_NPROC"] = options.processes
        limits["user"] = 2**20 + secrets.randbelow(2**29)
    return limits


async def _read_output(stream: asyncio.StreamReader, end_mark: bytes, limit: int) -> bytes:
    """Up to the mark. Of more than `limit` bytes it keeps both ends, since an error comes last."""
    head = b""
    tail = b""
    size = 0
    while end_mark not in tail:
        data = await stream.read(2**16)
        if not data:
            raise EOFError(head.decode(errors="replace"))
        head += data[: limit - len(head)]
        tail = tail[-limit - len(end_mark) :] + data
        size += len(data)
    end = tail.index(end_mark)
    size -= len(tail) - end
    if size <= limit:
        return head[:size]
    tail = tail[:end]
    return b"%b\n[%d bytes cut]\n%b" % (head[: limit // 2], size - limit, tail[limit // 2 - limit :])
