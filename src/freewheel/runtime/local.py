"""Workers as processes on this machine. None outlives its runtime."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Coroutine, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

from freewheel.network import LOOPBACK, Address, address_toward, reserved_port
from freewheel.runtime.fork_server import DUMP_STACKS, FORK, NUMBER
from freewheel.runtime.logs import WorkerLogs
from freewheel.runtime.output_pipe import OutputPipe
from freewheel.runtime.process_tree import kill_group
from freewheel.runtime.protocol import ResourceBundle, Setup
from freewheel.runtime.service import Api, Result, ServiceSpec
from freewheel.runtime.ticks import sleep_in_ticks
from freewheel.runtime.worker import Client, Worker, WorkerDied

IMPORT_SECONDS = 1800.0
REPLY_SECONDS = 60.0
STACK_SECONDS = 0.1
WorkerType = TypeVar("WorkerType", bound=Worker)


class _ForkServer:
    """The controller's end of the process that forks workers."""

    def __init__(self, setup: Setup, stack_file: IO[bytes], output: int) -> None:
        self._control, child_end = socket.socketpair()
        self._control.setblocking(False)
        self._has_forked = False
        package_parent = str(Path(__file__).parents[2])
        script = f"import runpy, sys; sys.path.append({package_parent!r}); "
        script += "runpy.run_module('freewheel.runtime.fork_server', run_name='__main__')"
        descriptors = [child_end.fileno(), stack_file.fileno()]
        with child_end:
            self._process = subprocess.Popen(
                # -P keeps a user's own `tokenize.py` or `torch/` from shadowing a library.
                [sys.executable, "-P", "-c", script, *map(str, descriptors), *setup.preload],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # keeps Ctrl-C from the workers: the controller decides how they end
                env={**setup.environment, **os.environ},
            )
        self.pid = self._process.pid

    async def request(self, number: int, *descriptors: int) -> int | None:
        """Returns the pid that was forked or reaped, or None if the fork server is dead or doesn't answer."""
        reply = asyncio.ensure_future(asyncio.get_running_loop().sock_recv(self._control, NUMBER.size))
        timeout = asyncio.ensure_future(sleep_in_ticks(REPLY_SECONDS if self._has_forked else IMPORT_SECONDS))
        try:
            with suppress(OSError):
                socket.send_fds(self._control, [NUMBER.pack(number)], descriptors)
                await asyncio.wait([reply, timeout], return_when=asyncio.FIRST_COMPLETED)
                if reply.done() and reply.result():
                    self._has_forked = True
                    return int(NUMBER.unpack(reply.result())[0])
            return None
        finally:
            reply.cancel()
            timeout.cancel()
            await asyncio.gather(reply, timeout, return_exceptions=True)

    def close(self, seconds: float) -> None:
        with self._control, suppress(OSError):
            # It reaps its children and then hangs up. If it is still importing, it has none.
            self._control.shutdown(socket.SHUT_WR)
            self._control.settimeout(seconds)
            while self._has_forked and self._control.recv(NUMBER.size):
                pass
        kill_group(self._process.pid)
        self._process.wait()


class LocalRuntime:
    """The `Runtime` of one machine. Use it with `async with`."""

    def __init__(self, setup: Setup | None = None, logs: WorkerLogs | None = None) -> None:
        self.workers: list[Worker] = []
        self.logs = logs or WorkerLogs()
        self.waiting_for_node = 0
        self._setup = setup or Setup()
        self._stack_file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._pipes: list[OutputPipe] = []
        self._fork_server = self._start_fork_server()
        self._fork_server_lock = asyncio.Lock()
        self._requests: set[asyncio.Task[Any]] = set()
        self._reserved_ports = ExitStack()

    async def __aenter__(self) -> "LocalRuntime":
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            for request in self._requests:
                request.cancel()
            await asyncio.gather(*self._requests, return_exceptions=True)
        finally:
            for worker in self.workers:
                worker.disconnect()
            self._fork_server.close(seconds=10)
            self._stack_file.close()
            self._reserved_ports.close()
            for pipe in self._pipes:
                pipe.close()

    async def start(
        self, name: str, service: ServiceSpec[Api], *, bundle: str = "", wait_forever: bool = False
    ) -> Client[Api]:
        client: Client[Api] = await self.fork(name, Client)
        client.start_service(service)
        return client

    async def fork(self, name: str, worker_type: type[WorkerType]) -> WorkerType:
        """A connected worker that has no service yet."""
        return await self._shielded(self._fork(name, worker_type))

    async def reserve_address(self, bundle: str, peer: str = LOOPBACK) -> Address:
        host = address_toward(peer)
        return host, self.reserve_port(host)

    def reserve_port(self, host: str) -> int:
        return self._reserved_ports.enter_context(reserved_port(host))

    async def check_shared(self, folder: Path, what: str, *, is_written: bool) -> None:
        """On one machine, every folder is shared."""

    async def stop(self, worker: Worker) -> None:
        worker.disconnect()
        await self._shielded(self._reap(worker))

    async def stacks(self) -> dict[str, str]:
        stacks = {}
        for worker in list(self.workers):
            if worker.is_dead:
                continue
            self._stack_file.seek(0)  # every worker shares this position
            self._stack_file.truncate()
            with suppress(ProcessLookupError):
                os.kill(worker.pid, DUMP_STACKS)
            await asyncio.sleep(STACK_SECONDS)
            text = os.pread(self._stack_file.fileno(), 2**20, 0).decode(errors="replace")
            stacks[str(worker)] = text or "It gave no answer.\n"
        return stacks

    async def _shielded(self, exchange: Coroutine[Any, Any, Result]) -> Result:
        """An exchange that was cancelled halfway would leave its reply for the next one to read."""
        request = asyncio.create_task(exchange)
        self._requests.add(request)
        request.add_done_callback(self._requests.discard)
        return await asyncio.shield(request)

    async def _fork(self, name: str, worker_type: type[WorkerType]) -> WorkerType:
        async with self._fork_server_lock:
            for _ in range(2):
                own_end, worker_end = socket.socketpair()
                pipe = self._open_pipe()
                with worker_end:
                    pid = await self._fork_server.request(FORK, worker_end.fileno(), pipe.writer)
                if pid is not None:
                    return await self._connect(worker_type(name, pid), own_end, pipe)
                own_end.close()
                pipe.close()
                self._replace_fork_server()
        raise WorkerDied("No worker can be started: the process that forks them keeps dying.")

    async def _connect(self, worker: WorkerType, connection: socket.socket, pipe: OutputPipe) -> WorkerType:
        pipe.follow(partial(self.logs.on_output, worker.name, f"pid {worker.pid}"))
        worker.death.add_done_callback(lambda _: pipe.drain())
        self.workers.append(worker)
        await asyncio.get_running_loop().create_unix_connection(lambda: worker, sock=connection)
        return worker

    async def _reap(self, worker: Worker) -> None:
        async with self._fork_server_lock:
            if worker in self.workers:
                self.workers.remove(worker)
                if await self._fork_server.request(worker.pid) is None:
                    self._replace_fork_server()

    def _replace_fork_server(self) -> None:
        for worker in self.workers:
            worker.fail(WorkerDied(f"The {worker.name} was lost with the process that forked it."))
        self.workers.clear()
        self._fork_server.close(seconds=0)
        self._fork_server = self._start_fork_server()

    def _start_fork_server(self) -> _ForkServer:
        pipe = self._open_pipe()
        server = _ForkServer(self._setup, self._stack_file, pipe.writer)
        pipe.follow(partial(self.logs.on_output, "fork server", f"pid {server.pid}"))
        return server

    def _open_pipe(self) -> OutputPipe:
        """It stays open until every process that holds it has ended, or the runtime closes."""
        self._pipes = [pipe for pipe in self._pipes if not pipe.is_closed]
        self._pipes.append(OutputPipe())
        return self._pipes[-1]


def on_this_machine(
    setup: Setup, bundles: Sequence[ResourceBundle], logs: WorkerLogs | None = None
) -> LocalRuntime:
    """The `OpenRuntime` of one machine, which reserves nothing."""
    return LocalRuntime(setup, logs)
