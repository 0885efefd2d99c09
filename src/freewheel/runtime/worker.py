"""The controller's end of the connection to one worker."""

import asyncio
import itertools
import time
from collections.abc import Callable
from typing import Any, cast

from freewheel.errors import InputError, RunError
from freewheel.records import Span
from freewheel.runtime.serving import REPORT
from freewheel.runtime.wire import Decoder, encode

TICK_SECONDS = 0.25


class WorkerDied(RunError):
    """A worker crashed, was killed or stopped answering."""


class Worker(asyncio.Protocol):
    """Calls are handled in the order they were made."""

    def __init__(self, name: str, pid: int) -> None:
        self.name, self.pid = name, pid
        self.death: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        """Resolves to the error that every call then raises."""
        self.on_spans: Callable[[list[Span]], None] = lambda spans: None
        """Given the worker's new spans, which come with each heartbeat."""
        self.on_notice: Callable[[Any], None] = lambda notice: None
        self._last_heard = time.monotonic()
        self._decoder, self._calls = Decoder(), itertools.count()
        self._pending: dict[int, asyncio.Future[Any]] = {}
        self._outbox: list[bytes] = []
        self._transport: asyncio.Transport

    @property
    def silence(self) -> float:
        """Seconds since it last sent anything. A live worker sends a heartbeat even while it computes."""
        return time.monotonic() - self._last_heard

    async def fall_silent(self, seconds: float) -> None:
        """Return once it has. This counts ticks, so that a pause of the whole run isn't blamed on it."""
        quiet = 0.0
        while quiet <= seconds:
            await asyncio.sleep(TICK_SECONDS)
            quiet = min(quiet + TICK_SECONDS, self.silence)

    def call(self, method: str, *args: Any) -> asyncio.Future[Any]:
        answer = asyncio.get_running_loop().create_future()
        if self.death.done():
            answer.set_exception(self.death.result())
        else:
            call = next(self._calls)
            self._pending[call] = answer
            self._post((call, method, args))
        return answer

    def tell(self, method: str, *args: Any) -> None:
        """Call without waiting for an answer."""
        self._post((None, method, args))

    def report(self) -> asyncio.Future[None]:
        """Resolves once it has handled every earlier call and sent its spans."""
        return self.call(REPORT)

    def give_up(self, error: Exception) -> None:
        if self.death.done():
            return
        self.death.set_result(error)
        self._transport.abort()
        for answer in self._pending.values():
            if not answer.done():
                answer.set_exception(error)
        self._pending.clear()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._last_heard = time.monotonic()
        for message in self._decoder.feed(data):
            if isinstance(message, InputError):
                self.give_up(message)
            elif isinstance(message, RunError):
                self.give_up(WorkerDied(f"The {self.name} failed. {message}"))
            elif isinstance(message, list):
                self.on_spans(message)
            elif message[0] is None:
                self.on_notice(message[1])
            elif (answer := self._pending.pop(message[0], None)) and not answer.done():
                answer.set_result(message[1])

    def connection_lost(self, error: Exception | None) -> None:
        self.give_up(
            WorkerDied(f"The {self.name} (pid {self.pid}) was killed or crashed. Did memory run out?")
        )

    def _post(self, message: Any) -> None:
        # What is posted in one pass of the event loop goes as one write, and so joins one batch.
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(encode(message))

    def _flush(self) -> None:
        if not self.death.done():
            self._transport.write(b"".join(self._outbox))
        self._outbox.clear()
