"""Workers as processes on this machine. None outlives its runtime."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from freewheel.runtime.nursery import FORK, NUMBER
from freewheel.runtime.serving import START
from freewheel.runtime.worker import Worker, WorkerDied


class LocalRuntime:
    """Use it with `with`. `preload` names modules to import once for all workers."""

    def __init__(
        self,
        preload: Sequence[str] = (),
        environment: Mapping[str, str] = {},
        server: str = "freewheel.runtime.serving:Server",
    ) -> None:
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        self._asking = asyncio.Lock()
        self._workers: list[Worker] = []
        self._has_forked = False
        package_parent = str(Path(__file__).parents[2])
        # -P keeps a user's own `tokenize.py` or `torch/` in the working folder from shadowing a library.
        launch = f"import runpy, sys; sys.path.append({package_parent!r}); "
        launch += "runpy.run_module('freewheel.runtime.nursery', run_name='__main__')"
        with theirs:
            # Its own session keeps Ctrl-C away from the workers: the controller decides how they end.
            self._nursery = subprocess.Popen(
                [sys.executable, "-P", "-c", launch, str(theirs.fileno()), server, *preload],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
                env={**environment, **os.environ},
            )

    def __enter__(self) -> "LocalRuntime":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.give_up(WorkerDied(f"The {worker.name} was shut down."))
        with self._control, suppress(OSError):
            # The nursery reaps its children and then hangs up. If it is still importing, it has none.
            self._control.shutdown(socket.SHUT_WR)
            self._control.settimeout(10)
            while self._has_forked and self._control.recv(NUMBER.size):
                pass
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._nursery.pid, signal.SIGKILL)
        self._nursery.wait()

    async def start(self, name: str, service: str, *args: Any) -> Worker:
        """Start a worker that hosts `service`, given as `module:Class`. Calls queue until it is built."""
        ours, theirs = socket.socketpair()
        with theirs:
            worker = Worker(name, await self._ask(FORK, theirs.fileno()))
        await asyncio.get_running_loop().create_unix_connection(lambda: worker, sock=ours)
        self._workers.append(worker)
        self._has_forked = True
        worker.tell(START, service, *args)
        return worker

    async def stop(self, worker: Worker) -> None:
        worker.give_up(WorkerDied(f"The {worker.name} was shut down."))
        self._workers.remove(worker)
        with suppress(WorkerDied):  # with the nursery gone, the closed socket has to do
            await self._ask(worker.pid)

    async def _ask(self, request: int, *descriptors: int) -> int:
        async with self._asking:
            with suppress(OSError):
                socket.send_fds(self._control, [NUMBER.pack(request)], descriptors)
                if answer := await asyncio.get_running_loop().sock_recv(self._control, NUMBER.size):
                    return int(NUMBER.unpack(answer)[0])
        raise WorkerDied("No worker can be started: the process that forks them has died.")
