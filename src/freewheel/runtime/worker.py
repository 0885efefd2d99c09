"""The controller's end of the connection to one worker."""

import asyncio
import copy
import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, Generic, cast

from freewheel.errors import InputError, RunError
from freewheel.network import LOOPBACK
from freewheel.records import Span
from freewheel.runtime.messages import (
    Call,
    Decoder,
    ExpectPauses,
    Failure,
    Heartbeat,
    Listen,
    Notice,
    Pace,
    Ping,
    Reply,
    Start,
    ToWorker,
    encode,
)
from freewheel.runtime.service import Api_co, Callback, Method, Params, Result, ServiceSpec
from freewheel.runtime.ticks import wait_until_unchanged

REMEMBERED_GAPS = 1024


class WorkerDied(RunError):
    """A worker crashed, was killed or stopped answering."""


class NodeLost(WorkerDied):
    """A worker was lost with its node, or with the way to it. Its own code is not known to be at fault."""


class Contact:
    """When a worker's node has answered. While the node is late, the worker's silence says nothing."""

    def __init__(self, expected_seconds: float = math.inf) -> None:
        """The node is late once it has not answered for `expected_seconds`. This machine never is."""
        self.answered_at = time.monotonic()
        self._expected_seconds = expected_seconds
        self._gaps: deque[tuple[float, float]] = deque(maxlen=REMEMBERED_GAPS)

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self._due_at

    def note_answer(self) -> None:
        if self.is_late:
            self._gaps.append((self._due_at, time.monotonic()))
        self.answered_at = time.monotonic()

    def late_seconds(self, since: float) -> float:
        gaps = [*self._gaps, (self._due_at, time.monotonic())]
        return sum(max(0.0, end - max(start, since)) for start, end in gaps)

    @property
    def _due_at(self) -> float:
        return self.answered_at + self._expected_seconds


class Worker(asyncio.Protocol):
    """A worker process as supervision sees it, whatever service it hosts. `Client` adds the calls."""

    def __init__(self, name: str, pid: int, node: str = "", clock_offset: float = 0.0) -> None:
        """On a cluster it has a `node`, whose clock is `clock_offset` seconds ahead of the controller's."""
        self.name = name
        self.pid = pid
        self.host = node or LOOPBACK
        self.contact = Contact()
        self.costs: dict[str, float] = {}
        """What it last said that its work costs."""
        self.death: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        """Resolves to the error that every call then raises."""
        self.on_spans: Callable[[list[Span]], None] = lambda spans: None
        """Given the worker's new spans, which come with each heartbeat."""
        self.has_answered = False
        self.progress = 0
        """Grows with each reply, and while a long call advances."""
        self._node = node
        self._clock_offset = clock_offset
        self._last_heard = time.monotonic()
        self._service_progress = 0
        self._peer_calls = 0
        self._decoder = Decoder()
        self._call_ids = itertools.count()
        self._pending: dict[int, tuple[str, asyncio.Future[Any]]] = {}
        self._callbacks: dict[int, Callable[..., None]] = {}
        self._outbox: list[bytes] = []
        self._transport: asyncio.Transport

    def __str__(self) -> str:
        place = f" on {self._node}" if self._node else ""
        return f"{self.name} (pid {self.pid}{place})"

    @property
    def is_dead(self) -> bool:
        return self.death.done()

    @property
    def silence(self) -> float:
        """Seconds since it last sent anything. A live worker sends a heartbeat even while it computes."""
        return time.monotonic() - self._last_heard

    @property
    def pending_calls(self) -> Counter[str]:
        """How many calls of each method it has yet to answer."""
        own = Counter(method for method, reply in self._pending.values() if not reply.done())
        return own + Counter({"other workers": self._peer_calls})

    async def wait_for_silence(self, seconds: float) -> None:
        await wait_until_unchanged(lambda: self._last_heard, seconds, is_paused=lambda: self.contact.is_late)

    async def wait_for_stall(self, seconds: float) -> None:
        """Return once it has had a call pending and made no progress for so long, heartbeat or not."""
        await wait_until_unchanged(
            lambda: self.progress if self.pending_calls else object(),
            seconds,
            is_paused=lambda: self.contact.is_late,
        )

    async def raise_on_death(self) -> None:
        raise await asyncio.shield(self.death)

    def ping(self) -> asyncio.Future[None]:
        """Resolves once it has started its service, begun every earlier call and sent its spans."""
        call_id = next(self._call_ids)
        return self._request(call_id, "ping", Ping(call_id))

    def pace_heartbeats(self, seconds: float) -> None:
        self._send(Pace(seconds))

    def expect_pauses(self) -> None:
        self._send(ExpectPauses())

    def listen(self, key: bytes) -> asyncio.Future[int]:
        """Let the workers that have `key` call it. Resolves to its port on `host`. Ask only once."""
        call_id = next(self._call_ids)
        return self._request(call_id, "listen", Listen(call_id, self.host, key))

    def fail(self, error: Exception) -> None:
        """Close the connection, and make every pending and later call raise `error`."""
        if self.is_dead:
            return
        self.death.set_result(error)
        self._transport.abort()
        for _, reply in self._pending.values():
            if not reply.done():
                reply.set_exception(copy.copy(error))  # a shared one would gather every caller's frames
        self._pending.clear()
        self._peer_calls = 0

    def disconnect(self) -> None:
        """Fail it because it is no longer wanted."""
        self.fail(WorkerDied(f"The {self.name} was shut down."))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.fail(WorkerDied(f"The {self} was killed or crashed. Did memory run out?"))

    def data_received(self, data: bytes) -> None:
        self._last_heard = time.monotonic()
        for message in self._decoder.feed(data):
            if isinstance(message, Reply):
                self._on_reply(message)
            elif isinstance(message, Notice):
                self._callbacks[message.callback](*message.args, **message.kwargs)
            elif isinstance(message, Heartbeat):
                self._on_heartbeat(message)
            else:
                self._on_failure(message)

    def _on_reply(self, message: Reply) -> None:
        if message.id not in self._pending:  # the worker has been failed
            return
        _, reply = self._pending.pop(message.id)
        self.progress += 1
        self.has_answered = True
        if not reply.done():
            reply.set_result(message.result)

    def _on_heartbeat(self, heartbeat: Heartbeat) -> None:
        if heartbeat.progress != self._service_progress:
            self._service_progress = heartbeat.progress
            self.progress += 1
        self.costs = heartbeat.costs
        self._peer_calls = heartbeat.peer_calls
        for span in heartbeat.spans:
            span.start -= self._clock_offset
            span.end -= self._clock_offset
        self.on_spans(heartbeat.spans)

    def _on_failure(self, failure: Failure) -> None:
        if isinstance(failure.error, InputError):  # a restart would not help
            self.fail(failure.error)
        else:
            self.fail(WorkerDied(f"The {self.name} failed. {failure.error}"))

    def _request(self, call_id: int, label: str, message: Call | Ping | Listen) -> asyncio.Future[Any]:
        reply = asyncio.get_running_loop().create_future()
        if self.death.done():
            reply.set_exception(copy.copy(self.death.result()))
        else:
            self._pending[call_id] = (label, reply)
            self._send(message)
        return reply

    def _send(self, message: ToWorker) -> None:
        # What is sent in one pass of the event loop goes as one write, and so joins one batch.
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(encode(message))

    def _flush(self) -> None:
        if not self.death.done():
            self._transport.write(b"".join(self._outbox))
        self._outbox.clear()


class Client(Worker, Generic[Api_co]):
    """A worker whose service follows the protocol `Api_co`, against which mypy checks each call."""

    def start_service(self, service: ServiceSpec[Api_co]) -> None:
        """The runtime calls this once it has connected the worker."""
        args = list(service.args)
        for index, argument in enumerate(args):
            if isinstance(argument, Callback):
                self._callbacks[index] = argument.function
                args[index] = None
        self._send(Start(service.path, args, service.kwargs, list(self._callbacks)))

    def call(
        self, method: Method[Api_co, Params, Result], /, *args: Params.args, **kwargs: Params.kwargs
    ) -> asyncio.Future[Result]:
        """Send the call now, whether or not the result is ever awaited."""
        call_id = next(self._call_ids)
        return self._request(call_id, method.__name__, Call(call_id, method.__name__, args, kwargs))

    def tell(
        self, method: Method[Api_co, Params, Result], /, *args: Params.args, **kwargs: Params.kwargs
    ) -> None:
        """Call without asking for a reply."""
        self._send(Call(None, method.__name__, args, kwargs))
