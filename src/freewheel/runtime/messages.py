"""The messages between the controller and its own workers.

Each is a pickle with its length in front, because arguments include users' own objects and may exceed 4 GB.
"""

import pickle
import struct
from typing import Any, TypeAlias

from msgspec import Struct

from freewheel.errors import InputError, RunError
from freewheel.records import Span

_LENGTH = struct.Struct("!Q")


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


class Reply(Struct):
    """The result of the call or ping that has the same id."""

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


class Failure(Struct):
    """The last message of a worker that has met an error."""

    error: InputError | RunError


ToWorker: TypeAlias = Start | Call | Ping
ToController: TypeAlias = Reply | Notice | Heartbeat | Failure


def encode(message: ToWorker | ToController) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


class Decoder:
    """Finds messages in a stream of bytes, which may come from a socket or through Ray."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """The messages that are complete once `data` has arrived."""
        self._buffer += data
        messages = []
        start = 0
        while len(self._buffer) - start >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(self._buffer, start)
            end = start + _LENGTH.size + length
            if end > len(self._buffer):
                break
            messages.append(pickle.loads(self._buffer[end - length : end]))
            start = end
        del self._buffer[:start]
        return messages
