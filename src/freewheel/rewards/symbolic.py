"""Compares expressions in another process, where one that never ends can be stopped from any thread."""

import json
import os
import subprocess
import sys
import threading
from fractions import Fraction
from functools import lru_cache
from pathlib import Path

from freewheel.extras import check_extra

CPU_SECONDS = 2
SERVERS = 2
SERVER = Path(__file__).with_name("symbolic_server.py")


class _ServerPool:
    """Comparison servers that threads share. A forked process starts its own."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._idle: list[subprocess.Popen[str]] = []
        self._slots = threading.Semaphore(SERVERS)

    def request(self, line: str) -> str:
        with self._slots:
            try:
                server = self._idle.pop()
            except IndexError:
                server = _start()
            assert server.stdin and server.stdout
            server.stdin.write(f"{line}\n")
            server.stdin.flush()
            while server.stdout.readline().strip() not in ("started", ""):
                pass  # a 0 that answers no request: the server's child was killed while it was idle
            reply: str = server.stdout.readline().strip()
            if not reply:
                raise RuntimeError("the process that compares expressions was killed")
            self._idle.append(server)
            return reply


_servers = _ServerPool()


@lru_cache(maxsize=4096)
def same_expression(given: str, wanted: str, error: Fraction) -> bool:
    """Both are LaTeX. An answer that takes over `CPU_SECONDS` to work out is wrong."""
    return _servers.request(json.dumps([given, wanted, str(error)])) == "1"


def require_verifier() -> None:
    check_extra("math_verify", "python", "Grading maths")


def _start() -> "subprocess.Popen[str]":
    require_verifier()
    server = subprocess.Popen(
        [sys.executable, "-P", str(SERVER), str(CPU_SECONDS)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
        text=True,
        start_new_session=True,
    )
    assert server.stdout and server.stderr
    server.wait()
    with server.stderr:
        errors = server.stderr.read()
    if not server.stdout.readline():
        last_line = errors.strip().rpartition("\n")[2]
        raise RuntimeError(f"math-verify can't start: {last_line}")
    return server
