"""A Python interpreter that keeps its variables between calls, shut inside bubblewrap."""

import asyncio
import json
import os
import secrets
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import Field

from freewheel.config.call_limits import CALL_SECONDS
from freewheel.envs.builtin.question import QuestionOptions
from freewheel.envs.env import ToolError
from freewheel.errors import InputError

KERNEL = Path(__file__).with_name("kernel.py")
SYSTEM_FOLDERS = (  # not all of /usr, since containers often keep a project in /usr/src
    *(f"{root}/{part}" for root in ("", "/usr", "/usr/local") for part in ("bin", "lib", "lib32", "lib64")),
    *("/etc/alternatives", "/etc/ld.so.cache", "/usr/share/zoneinfo"),
)
SCRATCH = "/scratch"
START_SECONDS = 20
MB = 2**20
ENVIRONMENT = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
WAY_OUT = 'or, to run the model\'s code with all your rights, set the option sandbox = "none"'


class SandboxOptions(QuestionOptions):
    sandbox: Literal["bubblewrap", "none"] = "bubblewrap"
    seconds: float = Field(default=CALL_SECONDS, gt=0)
    memory_mb: int = Field(default=1024, ge=64)
    """For each process."""
    processes: int = Field(default=8, ge=1)
    scratch_mb: int = Field(default=64, ge=1)
    output: int = Field(default=4000, ge=1)
    """Bytes."""


class Interpreter:
    """It starts on first use, and again after code that had to be ended."""

    def __init__(self, options: SandboxOptions) -> None:
        self._options = options
        self._process: asyncio.subprocess.Process | None = None
        self._scratch: str | None = None

    async def run(self, code: str) -> str:
        if self._process is None:
            await self._start()
        try:
            async with asyncio.timeout(self._options.seconds):
                return await self._exchange(code)
        except TimeoutError:
            problem = f"the code ran for over {self._options.seconds:g} s"
        except EOFError:
            problem = "the code ended the interpreter"
        await self.close()
        raise ToolError(f"{problem}. Its variables and files are gone.")

    async def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(TimeoutError):  # with no sandbox, a process that left the group may hold the pipe
                await asyncio.wait_for(process.communicate(), 1)
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch = None

    async def _start(self) -> None:
        options = self._options
        limits = {
            "RLIMIT_AS": options.memory_mb * MB,
            "RLIMIT_FSIZE": options.scratch_mb * MB,
            "RLIMIT_CORE": 0,
        }
        if options.sandbox == "none":
            walls, home = [], tempfile.mkdtemp(prefix="freewheel-")
            self._scratch = home
        else:
            walls, home = _bubblewrap(options), SCRATCH
            # bubblewrap's own first process counts where it runs as the same user.
            limits["RLIMIT_NPROC"] = options.processes + bool(os.geteuid())
            if not os.geteuid():  # the limit on processes doesn't hold for root, and is shared by a user's
                limits["user"] = 2**20 + secrets.randbelow(2**29)
        self._process = await asyncio.create_subprocess_exec(
            *(*walls, sys.executable, "-s", "-u", "-c", KERNEL.read_text(), json.dumps(limits)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env=ENVIRONMENT | {"HOME": home, "TMPDIR": home},
            cwd=self._scratch,
            start_new_session=True,
        )
        try:
            await asyncio.wait_for(self._exchange(""), START_SECONDS)
        except (EOFError, TimeoutError) as error:
            await self.close()
            reason = str(error).strip() or "it did not answer"
            raise InputError(f"the sandbox can't start ({reason}). Allow it namespaces, {WAY_OUT}") from None

    async def _exchange(self, code: str) -> str:
        assert self._process and self._process.stdin and self._process.stdout
        mark, limit = secrets.token_hex(16).encode(), self._options.output
        self._process.stdin.write(json.dumps([code, mark.decode()]).encode() + b"\n")
        head, tail, size = b"", b"", 0
        while mark not in tail:
            if not (data := await self._process.stdout.read(2**16)):
                raise EOFError(head.decode(errors="replace"))
            head, tail, size = (
                head + data[: limit - len(head)],
                tail[-limit - len(mark) :] + data,
                size + len(data),
            )
        tail, size = tail[: tail.index(mark)], size - len(tail) + tail.index(mark)
        if size > limit:  # an error comes last
            head = b"%b\n[%d bytes cut]\n%b" % (head[: limit // 2], size - limit, tail[limit // 2 - limit :])
        return (head if size > limit else head[:size]).decode(errors="replace").rstrip("\n")


def _bubblewrap(options: SandboxOptions) -> list[str]:
    if (program := shutil.which("bwrap")) is None:
        raise InputError(f"there is no sandbox for the model's code. Install bubblewrap, {WAY_OUT}")
    command = [program, "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    command += [f"--unshare-{space}" for space in ("net", "pid", "ipc", "uts", "cgroup-try")]
    if os.geteuid():
        command += ["--unshare-user", "--disable-userns"]
    else:
        command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]  # the kernel then gives up root
    # Only the parts of a Python installation, which may share its folder with a user's own files.
    pythons = [
        f"{prefix}/{part}"
        for prefix in (sys.base_prefix, sys.prefix)
        for part in ("bin", "lib", "lib64", "pyvenv.cfg")
    ]
    for folder in dict.fromkeys([*SYSTEM_FOLDERS, *pythons]):
        if os.path.exists(folder):
            command += [part for parent in reversed(Path(folder).parents) for part in ("--dir", str(parent))]
            command += ["--ro-bind", folder, folder]
    command += [
        "--dev",
        "/dev",
        "--perms",
        "0777",
        "--size",
        str(options.scratch_mb * MB),
        "--tmpfs",
        SCRATCH,
    ]
    return [*command, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", SCRATCH]
