"""The main loop of a worker process whose calls are coroutines that run side by side."""

import asyncio
import importlib
import os
import signal
import socket
import threading
from contextlib import suppress
from typing import Any, NoReturn

from freewheel.runtime.serving import HEARTBEAT_SECONDS, REPORT, START, Heartbeat, as_command_error
from freewheel.runtime.wire import Decoder, encode


class AsyncServer:
    """The service is made with a function that sends notices, and `start` is awaited before any call."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._decoder = connection, Decoder()
        self._sending = threading.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._started = asyncio.Event()
        self._service: Any = None

    def serve(self) -> NoReturn:
        os.setpgid(0, 0)  # so that the processes it starts end with it
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the user's code may fork, and end its children so
        loop = asyncio.new_event_loop()
        os.register_at_fork(after_in_child=self._connection.close)  # or a child would hide a crash
        loop.call_soon(self._beat)
        loop.add_reader(self._connection, self._read)
        try:
            loop.run_forever()
        finally:
            _end()

    def _beat(self) -> None:
        """From the loop itself, so silence means that it is blocked."""
        self._send(Heartbeat([], 0))
        asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._beat)

    def _read(self) -> None:
        data = b""
        with suppress(ConnectionError):
            data = self._connection.recv(2**20)
        if not data:
            _end()
        for message in self._decoder.feed(data):
            task = asyncio.create_task(self._handle(*message))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _handle(self, call: int | None, method: str, args: tuple[Any, ...]) -> None:
        try:
            if method == START:
                module, _, name = args[0].partition(":")
                self._service = getattr(importlib.import_module(module), name)(self._notify)
                await self._service.start(*args[1:])
                self._started.set()
                return
            await self._started.wait()
            result = None if method == REPORT else await getattr(self._service, method)(*args)
            if call is not None:
                self._send((call, result))
        except Exception as error:
            self._send(as_command_error(error))
            _end()

    def _notify(self, notice: Any) -> None:
        """From any thread. It has left the process when this returns, so it outlasts a crash."""
        self._send((None, notice))

    def _send(self, message: Any) -> None:
        data = encode(message)
        try:
            with self._sending:
                self._connection.sendall(data)
        except OSError:
            _end()  # the controller is gone


def _end() -> NoReturn:
    os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
