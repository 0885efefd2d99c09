"""The main loop of a worker process."""

import importlib
import os
import re
import select
import socket
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

from freewheel.errors import InputError, RunError
from freewheel.records import Span
from freewheel.runtime.spans import SpanRecorder
from freewheel.runtime.wire import Decoder, encode

START = "__init__"
REPORT = "__report__"
"""A call that returns once the spans recorded so far have been sent."""
HEARTBEAT_SECONDS = 0.5


@dataclass(frozen=True)
class Heartbeat:
    spans: list[Span]
    progress: int
    costs: dict[str, float] = field(default_factory=dict)


class Service:
    """What a worker hosts. A method that returns a Future is answered when that resolves."""

    out_of_memory_advice = ""

    @property
    def busy(self) -> bool:
        """While true, `work` is called over and over, with any waiting calls handled in between."""
        return False

    @property
    def progress(self) -> int:
        """A number that changes as a long call gets on. It is read from another thread."""
        return 0

    @property
    def costs(self) -> dict[str, float]:
        """Sent with each heartbeat, from another thread."""
        return {}

    def start(self, spans: SpanRecorder) -> Future[None] | None:
        """For a slow start that shows its progress. If the future that it returns fails, the worker ends."""
        return None

    def work(self) -> None:
        raise NotImplementedError


def as_command_error(error: Exception) -> Exception:
    if isinstance(error, InputError | RunError):
        return error
    traceback.print_exception(error)
    return RunError(f"{type(error).__name__}: {error}")


class Server:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._outbox: list[bytes] = []
        self._service = Service()
        self._out_of_memory_advice = ""
        self._spans = SpanRecorder()
        self._accounted_until = time.monotonic()

    def serve(self) -> NoReturn:
        """Any exception ends the worker, since its state is then unknown. The controller is told why."""
        threading.Thread(target=self._beat, daemon=True).start()
        decoder, poller = Decoder(), select.poll()
        poller.register(self._connection, select.POLLIN)
        try:
            while True:
                while poller.poll(0) or (not self._service.busy and self._idle(poller)):
                    if not (data := self._connection.recv(2**20)):
                        os._exit(0)
                    for message in decoder.feed(data):
                        self._handle(*message)
                        self._flush()  # the next call may be a whole training step
                self._timed(self._service.work)
                self._flush()
        except ConnectionError:
            os._exit(0)
        except Exception as error:
            self._die_of(error)

    def _die_of(self, error: Exception) -> NoReturn:
        if "out of memory" in str(error):
            error = RunError(f"It ran out of memory. {self._out_of_memory_advice}")
        elif re.search(r"Connection (closed|reset) by peer|Broken pipe", str(error)):
            error = RunError("It lost its connection to another worker.")
        self._send(encode(as_command_error(error)))
        os._exit(1)

    def _handle(self, call: int | None, method: str, args: tuple[Any, ...]) -> None:
        result = None
        if method == START:
            module, _, name = args[0].partition(":")
            kind = getattr(importlib.import_module(module), name)
            self._out_of_memory_advice = kind.out_of_memory_advice
            self._service = kind(*args[1:])
            result = self._service.start(self._spans)
            self._accounted_until = time.monotonic()
        elif method == REPORT:
            self._send_beat()
        else:
            result = self._timed(getattr(self._service, method), *args)
        if isinstance(result, Future):
            result.add_done_callback(partial(self._answer_future, call))
        else:
            self._answer(call, result)

    def _idle(self, poller: "select.poll") -> bool:
        poller.poll()
        self._accounted_until = time.monotonic()
        return True

    def _timed(self, method: Callable[..., Any], *args: Any) -> Any:
        """A span includes the reading and answering of calls that led up to it."""
        result = method(*args)
        start, self._accounted_until = self._accounted_until, time.monotonic()
        if name := getattr(method, "activity", None):
            self._spans.add(name, start, self._accounted_until)
        return result

    def _answer_future(self, call: int | None, future: Future[Any]) -> None:
        if threading.current_thread() is threading.main_thread():
            self._answer(call, future.result())
        elif isinstance(error := future.exception(), Exception):
            self._die_of(error)
        elif call is not None:
            self._send(encode((call, future.result())))

    def _answer(self, call: int | None, result: Any) -> None:
        if call is not None:
            self._outbox.append(encode((call, result)))

    def _flush(self) -> None:
        if self._outbox:
            self._send(b"".join(self._outbox))
            self._outbox.clear()

    def _beat(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            self._send_beat()

    def _send_beat(self) -> None:
        self._send(encode(Heartbeat(self._spans.take(), self._service.progress, self._service.costs)))

    def _send(self, data: bytes) -> None:
        try:
            with self._sending:
                self._connection.sendall(data)
        except OSError:
            os._exit(0)  # the controller is gone
