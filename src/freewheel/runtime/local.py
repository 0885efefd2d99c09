"""Workers as processes on this machine. None outlives its runtime."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from freewheel.network import LOOPBACK, Address, free_port
from freewheel.runtime.fork_server import FORK, NUMBER, SHOW_STACKS
from freewheel.runtime.protocol import ResourceBundle, Setup
from freewheel.runtime.serving import START
from freewheel.runtime.ticks import pass_awake
from freewheel.runtime.worker import Worker, WorkerDied

IMPORT_SECONDS, REPLY_SECONDS = 1800.0, 60.0
STACK_SECONDS = 0.1
End = TypeVar("End", bound=Worker)


class _ForkServer:
    """The controller's end of the process that forks workers."""

    def __init__(self, setup: Setup, stacks: IO[bytes]) -> None:
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        self._has_forked = False
        package_parent = str(Path(__file__).parents[2])
        # -P keeps a user's own `tokenize.py` or `torch/` in the working folder from shadowing a library.
        launch = f"import runpy, sys; sys.path.append({package_parent!r}); "
        launch += "runpy.run_module('freewheel.runtime.fork_server', run_name='__main__')"
        descriptors = [theirs.fileno(), stacks.fileno()]
        with theirs:
            # Its own session keeps Ctrl-C away from the workers: the controller decides how they end.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", launch, *map(str, descriptors), setup.server, *setup.preload],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
                env={**setup.environment, **os.environ},
            )

    async def ask(self, request: int, *descriptors: int) -> int | None:
        """None if it is dead or doesn't answer."""
        answer = asyncio.ensure_future(asyncio.get_running_loop().sock_recv(self._control, NUMBER.size))
        limit = asyncio.ensure_future(pass_awake(REPLY_SECONDS if self._has_forked else IMPORT_SECONDS))
        try:
            with suppress(OSError):
                socket.send_fds(self._control, [NUMBER.pack(request)], descriptors)
                await asyncio.wait([answer, limit], return_when=asyncio.FIRST_COMPLETED)
                if answer.done() and answer.result():
                    self._has_forked = True
                    return int(NUMBER.unpack(answer.result())[0])
            return None
        finally:
            answer.cancel()
            limit.cancel()
            await asyncio.gather(answer, limit, return_exceptions=True)

    def close(self, seconds: float) -> None:
        with self._control, suppress(OSError):
            # It reaps its children and then hangs up. If it is still importing, it has none.
            self._control.shutdown(socket.SHUT_WR)
            self._control.settimeout(seconds)
            while self._has_forked and self._control.recv(NUMBER.size):
                pass
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class LocalRuntime:
    """Use it with `async with`."""

    def __init__(self, setup: Setup | None = None) -> None:
        self._stacks = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._launch = (setup or Setup(), self._stacks)
        self._fork_server = _ForkServer(*self._launch)
        self._asking = asyncio.Lock()
        self._requests: set[asyncio.Task[Any]] = set()
        self.workers: list[Worker] = []
        self.waiting_for_room = 0

    async def __aenter__(self) -> "LocalRuntime":
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            for request in self._requests:
                request.cancel()
            await asyncio.gather(*self._requests, return_exceptions=True)
        finally:
            for worker in self.workers:
                worker.give_up(WorkerDied(f"The {worker.name} was shut down."))
            self._fork_server.close(seconds=10)
            self._stacks.close()

    async def start(
        self, name: str, service: str, *args: Any, bundle: str = "", patient: bool = False
    ) -> Worker:
        worker = await self.fork(name, Worker)
        worker.tell(START, service, *args)
        return worker

    async def fork(self, name: str, kind: type[End]) -> End:
        worker: End = await self._see_through(self._fork(name, kind))
        return worker

    async def free_address(self, bundle: str) -> Address:
        return LOOPBACK, free_port(LOOPBACK)

    async def check_shared(self, folder: Path, what: str, *, is_written: bool) -> None:
        """On one machine, everything is."""

    async def stop(self, worker: Worker) -> None:
        worker.give_up(WorkerDied(f"The {worker.name} was shut down."))
        await self._see_through(self._reap(worker))

    async def stacks(self) -> dict[str, str]:
        found = {}
        for worker in list(self.workers):
            if not worker.death.done():
                self._stacks.seek(0)  # every worker shares this position
                self._stacks.truncate()
                with suppress(ProcessLookupError):
                    os.kill(worker.pid, SHOW_STACKS)
                await asyncio.sleep(STACK_SECONDS)
                text = os.pread(self._stacks.fileno(), 2**20, 0).decode(errors="replace")
                found[str(worker)] = text or "It gave no answer.\n"
        return found

    async def _see_through(self, exchange: Any) -> Any:
        """One that was cancelled halfway would leave its answer for the next to read."""
        request = asyncio.create_task(exchange)
        self._requests.add(request)
        request.add_done_callback(self._requests.discard)
        return await asyncio.shield(request)

    async def _fork(self, name: str, kind: type[Worker]) -> Worker:
        async with self._asking:
            for _ in range(2):
                ours, theirs = socket.socketpair()
                with theirs:
                    pid = await self._fork_server.ask(FORK, theirs.fileno())
                if pid is not None:
                    self.workers.append(worker := kind(name, pid))
                    await asyncio.get_running_loop().create_unix_connection(lambda: worker, sock=ours)
                    return worker
                ours.close()
                self._replace_nursery()
        raise WorkerDied("No worker can be started: the process that forks them keeps dying.")

    async def _reap(self, worker: Worker) -> None:
        async with self._asking:
            if worker in self.workers:
                self.workers.remove(worker)
                if await self._fork_server.ask(worker.pid) is None:
                    self._replace_nursery()

    def _replace_nursery(self) -> None:
        for worker in self.workers:
            worker.give_up(WorkerDied(f"The {worker.name} was lost with the process that forked it."))
        self.workers.clear()
        self._fork_server.close(seconds=0)
        self._fork_server = _ForkServer(*self._launch)


def on_this_machine(setup: Setup, bundles: Sequence[ResourceBundle]) -> LocalRuntime:
    return LocalRuntime(setup)
