"""The controller's end of the connection to one worker."""

import asyncio
import copy
import itertools
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, cast

from freewheel.errors import InputError, RunError
from freewheel.network import LOOPBACK
from freewheel.records import Span
from freewheel.runtime.serving import REPORT, Heartbeat
from freewheel.runtime.ticks import stand_still
from freewheel.runtime.wire import Decoder, encode


class WorkerDied(RunError):
    """A worker crashed, was killed or stopped answering."""


class Worker(asyncio.Protocol):
    """Calls are handled in the order they were made."""

    def __init__(self, name: str, pid: int, node: str = "", clock_lead: float = 0.0) -> None:
        """On a cluster it has a `node`, whose clock is `clock_lead` seconds ahead of the controller's."""
        self.name, self.pid, self._node, self._clock_lead = name, pid, node, clock_lead
        self.host = node or LOOPBACK
        self.costs: dict[str, float] = {}
        """What it last said that its work costs."""
        self.death: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        """Resolves to the error that every call then raises."""
        self.on_spans: Callable[[list[Span]], None] = lambda spans: None
        """Given the worker's new spans, which come with each heartbeat."""
        self.on_notice: Callable[[Any], None] = lambda notice: None
        self.has_answered = False
        self.progress = 0
        """Grows with each answer, and while a long call gets on."""
        self._last_heard, self._last_beat = time.monotonic(), 0
        self._decoder, self._calls = Decoder(), itertools.count()
        self._pending: dict[int, tuple[str, asyncio.Future[Any]]] = {}
        self._outbox: list[bytes] = []
        self._transport: asyncio.Transport

    def __str__(self) -> str:
        return f"{self.name} (pid {self.pid}{self._node and ' on '}{self._node})"

    @property
    def silence(self) -> float:
        """Seconds since it last sent anything. A live worker sends a heartbeat even while it computes."""
        return time.monotonic() - self._last_heard

    async def fall_silent(self, seconds: float) -> None:
        await stand_still(lambda: self._last_heard, seconds)

    @property
    def owed(self) -> Counter[str]:
        """How many calls of each method it has yet to answer."""
        return Counter(method for method, answer in self._pending.values() if not answer.done())

    async def get_stuck(self, seconds: float) -> None:
        """Return once it has owed an answer and got nowhere for so long, heartbeat or not."""
        await stand_still(lambda: self.progress if self.owed else object(), seconds)

    async def raise_on_death(self) -> None:
        raise await asyncio.shield(self.death)

    def call(self, method: str, *args: Any) -> asyncio.Future[Any]:
        answer = asyncio.get_running_loop().create_future()
        if self.death.done():
            answer.set_exception(copy.copy(self.death.result()))
        else:
            call = next(self._calls)
            self._pending[call] = method, answer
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
        for _, answer in self._pending.values():
            if not answer.done():
                answer.set_exception(copy.copy(error))  # a shared one would gather every caller's frames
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
            elif isinstance(message, Heartbeat):
                self.progress += message.progress != self._last_beat
                self._last_beat, self.costs = message.progress, message.costs
                for span in message.spans:
                    span.start, span.end = span.start - self._clock_lead, span.end - self._clock_lead
                self.on_spans(message.spans)
            elif message[0] is None:
                self.on_notice(message[1])
            elif pending := self._pending.pop(message[0], None):
                self.progress, self.has_answered = self.progress + 1, True
                if not pending[1].done():
                    pending[1].set_result(message[1])

    def connection_lost(self, error: Exception | None) -> None:
        self.give_up(WorkerDied(f"The {self} was killed or crashed. Did memory run out?"))

    def _post(self, message: Any) -> None:
        # What is posted in one pass of the event loop goes as one write, and so joins one batch.
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(encode(message))

    def _flush(self) -> None:
        if not self.death.done():
            self._transport.write(b"".join(self._outbox))
        self._outbox.clear()
