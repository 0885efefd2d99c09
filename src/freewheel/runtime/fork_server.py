"""A process that imports the heavy libraries once and forks every worker from that.

Workers so start in milliseconds and share those libraries' memory. When the controller goes, however it
goes, this process sees its socket close and kills them all.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import pkgutil
import signal
import socket
import struct
import sys
import traceback
from typing import Any

from freewheel.output import unfailing_output

NUMBER = struct.Struct("!q")
FORK = 0
"""The request for a new worker, sent with its socket. Any other number is a worker to kill and reap."""
SHOW_STACKS = signal.SIGURG
"""Nothing else sends it, and by default it does no harm."""
PR_SET_PDEATHSIG = 1


def main(control: socket.socket, stacks: int, server_name: str, preload: list[str]) -> None:
    # A job scheduler sends this to every process, and the controller needs its workers to checkpoint.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.set_inheritable(stacks, False)
    faulthandler.register(SHOW_STACKS, stacks)
    gc.disable()
    server = pkgutil.resolve_name(server_name)
    for module in preload:
        importlib.import_module(module)
    # Frozen objects are never visited by the collector, so their pages stay shared after a fork.
    gc.freeze()
    gc.enable()
    children = set()
    with contextlib.suppress(ConnectionError):
        while True:
            request, descriptors, *_ = socket.recv_fds(control, NUMBER.size, 1)
            if not request:
                break
            (pid,) = NUMBER.unpack(request)
            if pid == FORK:
                children.add(answer := _fork(control, descriptors[0], server))
            else:
                children.remove(pid)
                _end(answer := pid)
            control.sendall(NUMBER.pack(answer))
    for pid in children:
        _end(pid)
    os._exit(0)


def _fork(control: socket.socket, descriptor: int, server: Any) -> int:
    if pid := os.fork():
        os.close(descriptor)
        return pid
    try:
        control.close()
        if sys.platform == "linux":  # so that even a stopped worker can't outlive this process
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        os.set_inheritable(descriptor, False)
        with unfailing_output():
            server(socket.socket(fileno=descriptor)).serve()
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _end(pid: int) -> None:
    # Children are reaped only here, so the pid can't have passed to another process.
    os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)  # if it leads a group, what it started
    os.waitpid(pid, 0)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), sys.argv[3], sys.argv[4:])
