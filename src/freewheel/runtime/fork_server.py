"""A process that imports the heavy libraries once and forks every worker from that.

Workers so start in milliseconds and share those libraries' memory. When the controller ends, however it
ends, this process sees its socket close and kills them all.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import signal
import socket
import struct
import sys
import traceback

from freewheel.output import unfailing_output
from freewheel.runtime.process_tree import kill_group
from freewheel.runtime.server import Server

NUMBER = struct.Struct("!q")
FORK = 0
"""The request for a new worker, with its socket and output pipe. Any other is a pid to kill."""
DUMP_STACKS = signal.SIGURG
"""Nothing else sends this signal, and by default it does no harm."""
PR_SET_PDEATHSIG = 1


def main(control: socket.socket, stack_file: int, preload: list[str]) -> None:
    # A job scheduler sends this to every process, and the controller needs its workers to checkpoint.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.set_inheritable(stack_file, False)
    faulthandler.register(DUMP_STACKS, stack_file)
    gc.disable()
    for module in preload:
        importlib.import_module(module)
    # Frozen objects are never visited by the collector, so their pages stay shared after a fork.
    gc.freeze()
    gc.enable()
    children = set()
    with contextlib.suppress(ConnectionError):
        while True:
            request, descriptors, *_ = socket.recv_fds(control, NUMBER.size, 2)
            if not request:
                break
            (number,) = NUMBER.unpack(request)
            if number == FORK:
                pid = _fork(control, *descriptors)
                children.add(pid)
            else:
                pid = number
                children.remove(pid)
                _kill_and_reap(pid)
            control.sendall(NUMBER.pack(pid))
    for pid in children:
        _kill_and_reap(pid)
    os._exit(0)


def _fork(control: socket.socket, descriptor: int, output: int) -> int:
    pid = os.fork()
    if pid:
        os.close(descriptor)
        os.close(output)
        return pid
    try:
        control.close()
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        faulthandler.enable()  # so that a crash in a C library leaves a stack in the log
        if sys.platform == "linux":  # so that even a stopped worker can't outlive this process
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        os.set_inheritable(descriptor, False)
        with unfailing_output():
            Server(socket.socket(fileno=descriptor)).serve()
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _kill_and_reap(pid: int) -> None:
    # Children are reaped only here, so the pid can't have passed to another process.
    os.kill(pid, signal.SIGKILL)
    kill_group(pid)  # what it started, if it leads a group
    os.waitpid(pid, 0)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), sys.argv[3:])
