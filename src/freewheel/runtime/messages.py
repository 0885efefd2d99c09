"""The messages between the controller and its own workers.

Each is a msgspec struct. On the wire it is its type's number and its length, then its fields as a pickle.
MessagePack can't carry them: arguments include users' own objects, and may exceed 4 GB.
"""

import pickle
import struct
from typing import Any, TypeAlias, get_args

from msgspec import Struct
from msgspec.structs import astuple

from freewheel.errors import InputError, RunError
from freewheel.records import Span

_HEADER = struct.Struct("!BQ")


class Start(Struct):
    """The first message to a worker: which service to construct."""

    path: str
    args: list[Any]
    kwargs: dict[str, Any]
    callbacks: list[int]
    """The places in `args` where the worker has to put a `Callback`."""


class Call(Struct):
    """Asks a worker to run a method of its service."""

    id: int | None
    """None if no reply is wanted."""
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Ping(Struct):
    """Asks a worker for a heartbeat and a reply, once every earlier call has begun."""

    id: int


class Listen(Struct):
    """Asks a worker to take calls from the peers that have `key`. The reply is its port."""

    id: int
    host: str
    key: bytes


class Pace(Struct):
    """Tells a worker how many seconds to leave between its heartbeats."""

    seconds: float


class ExpectPauses(Struct):
    """Tells a worker that its process may be stopped for a while, which must not set off its timers."""


class Reply(Struct):
    """The result of the request that has the same id."""

    id: int
    result: Any


class Notice(Struct):
    """A service has called one of its callbacks."""

    callback: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Heartbeat(Struct):
    """Shows that a worker is alive, and carries what it has measured since the last one."""

    spans: list[Span]
    progress: int
    costs: dict[str, float]
    peer_calls: int = 0
    """How many calls of other workers it has yet to answer."""


class Failure(Struct):
    """The last message of a worker that has met an error."""

    error: InputError | RunError


ToWorker: TypeAlias = Start | Call | Ping | Listen | Pace | ExpectPauses
ToController: TypeAlias = Reply | Notice | Heartbeat | Failure
_TYPES = get_args(ToWorker | ToController)


def encode(message: ToWorker | ToController) -> bytes:
    # To pickle the struct itself would look its class up by name, which costs more than all the rest.
    body = pickle.dumps(astuple(message), pickle.HIGHEST_PROTOCOL)
    return _HEADER.pack(_TYPES.index(type(message)), len(body)) + body


class Decoder:
    """Finds messages in a stream of bytes, which may come from a socket or through Ray."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """The messages that are complete once `data` has arrived."""
        self._buffer += data
        messages = []
        start = 0
        while len(self._buffer) - start >= _HEADER.size:
            type_number, length = _HEADER.unpack_from(self._buffer, start)
            end = start + _HEADER.size + length
            if end > len(self._buffer):
                break
            fields = pickle.loads(self._buffer[end - length : end])
            messages.append(_TYPES[type_number](*fields))
            start = end
        del self._buffer[:start]
        return messages
