"""Ends a program together with everything that it has started."""

import os
import signal
import subprocess
from contextlib import suppress

_KILL_GROUP_AT_END_OF_INPUT = ("/bin/sh", "-c", "trap '' TERM; read _; kill -KILL 0")


def kill_group(leader: int, signal_number: int = signal.SIGKILL) -> None:
    """Signal the process group that `leader` started. It is no error if the group is gone."""
    with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a group of zombies
        os.killpg(leader, signal_number)


class ProcessGuard:
    """A process group that can't outlive this process, even if this process is killed with SIGKILL.

    Start a program with `process_group=guard.group`. The group's leader is a shell that reads from a pipe
    which only this process holds. When the pipe closes, the shell kills the group.
    """

    def __init__(self) -> None:
        self._shell = subprocess.Popen(_KILL_GROUP_AT_END_OF_INPUT, stdin=subprocess.PIPE, process_group=0)
        self.group = self._shell.pid

    def __enter__(self) -> "ProcessGuard":
        return self

    def __exit__(self, *_: object) -> None:
        with self._shell:  # closes the pipe, and reaps the shell
            kill_group(self.group)

    def terminate(self) -> None:
        """Ask the group's programs to stop. The guard stays, for those that don't."""
        kill_group(self.group, signal.SIGTERM)
