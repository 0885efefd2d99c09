"""The command that runs a program with no network, and with no files but the system's and Python's."""

import os
import shutil
import sys
from pathlib import Path

from freewheel.errors import InputError

SCRATCH = "/scratch"
"""The only folder that the program can write to. It lives in memory."""
SYSTEM_FOLDERS = (  # not all of /usr, since containers often keep a project in /usr/src
    *(f"{root}/{part}" for root in ("", "/usr", "/usr/local") for part in ("bin", "lib", "lib32", "lib64")),
    *("/etc/alternatives", "/etc/ld.so.cache", "/usr/share/zoneinfo"),
)
NO_SANDBOX_ADVICE = 'or, to run the model\'s code with all your rights, set the option sandbox = "none"'


def bubblewrap_command(scratch_bytes: int) -> list[str]:
    """The words that go before the program's own."""
    program = shutil.which("bwrap")
    if program is None:
        raise InputError(f"there is no sandbox for the model's code. Install bubblewrap, {NO_SANDBOX_ADVICE}")
    command = [program, "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    command += [f"--unshare-{namespace}" for namespace in ("net", "pid", "ipc", "uts", "cgroup-try")]
    if os.geteuid():
        command += ["--unshare-user", "--disable-userns"]
    else:
        command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]  # kernel.py then gives up root
    for path in _readable_paths():
        for parent in reversed(Path(path).parents):
            command += ["--dir", str(parent)]
        command += ["--ro-bind", path, path]
    command += ["--dev", "/dev"]
    command += ["--perms", "0777", "--size", str(scratch_bytes), "--tmpfs", SCRATCH]
    return [*command, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", SCRATCH]


def _readable_paths() -> list[str]:
    # Only the parts of a Python installation, which may share its folder with a user's own files.
    python_parts = [
        f"{prefix}/{part}"
        for prefix in (sys.base_prefix, sys.prefix)
        for part in ("bin", "lib", "lib64", "pyvenv.cfg")
    ]
    return [path for path in dict.fromkeys([*SYSTEM_FOLDERS, *python_parts]) if os.path.exists(path)]
