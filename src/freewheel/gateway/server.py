"""The HTTP side of the gateway. Each environment worker has its own, so agents only ever call loopback."""

import asyncio
import hashlib
import json
import os
import secrets
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import uvicorn
from starlette.types import Receive, Scope, Send

from freewheel.errors import InputError
from freewheel.gateway.endpoint import Endpoint
from freewheel.gateway.openai_chat import (
    MODEL,
    ChatRequest,
    ChatResponse,
    Delivery,
    RequestError,
    RequestParser,
    chunks,
    completion,
)
from freewheel.network import listen

MAX_REQUEST_BYTES = 16 * 2**20
WRONG_KEY = RequestError("The API key is wrong, or its episode has ended.", "invalid_api_key", 401)
TOO_LARGE = RequestError(f"A request may have at most {MAX_REQUEST_BYTES:,} bytes.", "request_too_large", 413)
MODEL_CARD = {"id": MODEL, "object": "model", "created": 0, "owned_by": "freewheel"}


class Line:
    """One episode's calls, on their way to the controller and back."""

    def __init__(self, endpoint: Endpoint, ignored: Collection[str]) -> None:
        self.endpoint = endpoint
        self.unsent: list[ChatRequest] = []
        self.has_news = asyncio.Event()
        self.heard: set[int] = set()
        """The calls whose answers reached the agent."""
        self._answers: dict[int, asyncio.Future[ChatResponse | RequestError]] = {}
        self._asked: dict[bytes, tuple[int, Delivery]] = {}
        self._abandoned: set[int] = set()
        self._reader = RequestParser(ignored)

    def ask(
        self, body: bytes, *, is_retry: bool
    ) -> tuple[int, Delivery, asyncio.Future[ChatResponse | RequestError]]:
        """A client that tries again, or that hung up before, gets the answer to its first try."""
        digest = hashlib.blake2b(body, digest_size=16).digest()
        earlier = self._asked.get(digest)
        if earlier is None or not (is_retry or earlier[0] in self._abandoned):
            call, delivery = self._reader.read(body)
            self._asked[digest] = earlier = call.number, delivery
            self._answers[call.number] = asyncio.get_running_loop().create_future()
            self.unsent.append(call)
            self.has_news.set()
        self._abandoned.discard(earlier[0])
        return *earlier, self._answers[earlier[0]]

    def abandon(self, number: int) -> None:
        self._abandoned.add(number)

    def answer(self, number: int, answer: ChatResponse | RequestError) -> None:
        if not self._answers[number].done():
            self._answers[number].set_result(answer)

    def hang_up(self) -> None:
        for number in self._answers:
            self.answer(number, WRONG_KEY)


class Gateway:
    """A bare ASGI application, since a framework's routing would cost as much as the rest of a call."""

    def __init__(self, base_url: str, ignored: Collection[str]) -> None:
        self._ignored = ignored
        self._base_url, self._lines = base_url, dict[bytes, Line]()

    def open(self) -> Line:
        key = f"fw-{secrets.token_urlsafe(24)}"
        self._lines[key.encode()] = line = Line(Endpoint(self._base_url, key, MODEL), self._ignored)
        return line

    def close(self, line: Line) -> None:
        self._lines.pop(line.endpoint.api_key.encode(), None)
        line.hang_up()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, route = dict(scope["headers"]), (scope["method"], scope["path"])
        key = headers.get(b"authorization", b"").rpartition(b" ")[2]
        try:
            if key not in self._lines:
                raise WRONG_KEY.copy()
            if route == ("POST", "/v1/chat/completions"):
                if (body := await _read_body(receive, headers)) is not None:
                    await self._complete(key, body, headers, receive, send)
            elif route == ("GET", "/v1/models"):
                await _respond(send, 200, json.dumps({"object": "list", "data": [MODEL_CARD]}))
            elif route == ("GET", f"/v1/models/{MODEL}"):
                await _respond(send, 200, json.dumps(MODEL_CARD))
            else:
                raise RequestError(
                    "Only POST /v1/chat/completions and GET /v1/models are served.", "unknown_url", 404
                )
        except RequestError as refusal:
            await _respond(send, refusal.status, json.dumps(refusal.as_json()))

    async def _complete(
        self, key: bytes, body: bytes, headers: dict[bytes, bytes], receive: Receive, send: Send
    ) -> None:
        if (line := self._lines.get(key)) is None:  # its episode ended while the body came in
            raise WRONG_KEY.copy()
        number, delivery, answering = line.ask(
            body, is_retry=headers.get(b"x-stainless-retry-count", b"0") != b"0"
        )
        leaving: asyncio.Future[Any] = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if leaving.done():
                line.abandon(number)
                return
        finally:
            leaving.cancel()
        if isinstance(answer := answering.result(), RequestError):
            raise answer.copy()
        line.heard.add(number)
        id = f"chatcmpl-{os.urandom(8).hex()}"
        if delivery.streams:
            events = [*map(json.dumps, chunks(id, answer, with_usage=delivery.with_usage)), "[DONE]"]
            await _respond(send, 200, "".join(f"data: {each}\n\n" for each in events), b"text/event-stream")
        else:
            await _respond(send, 200, json.dumps(completion(id, answer)))


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they belong to the run


@asynccontextmanager
async def serve_gateway(host: str, ignored: Collection[str] = ()) -> AsyncIterator[Gateway]:
    try:
        listener = listen(host)
    except OSError as error:
        raise InputError(
            f"gateway_host: can't listen on {host} ({error.strerror}). Name an address of this machine"
        ) from None
    gateway = Gateway(
        f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1", ignored
    )
    options: dict[str, Any] = {"lifespan": "off", "ws": "none", "log_config": None, "log_level": "critical"}
    options |= {"access_log": False, "proxy_headers": False, "server_header": False, "date_header": False}
    # A connection that the server closed while a tool ran would cost its client a retry.
    server = _Server(uvicorn.Config(gateway, interface="asgi3", timeout_keep_alive=600, **options))
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield gateway
    finally:
        server.should_exit = server.force_exit = True
        await serving


async def _read_body(receive: Receive, headers: dict[bytes, bytes]) -> bytes | None:
    """None if the client leaves first."""
    body = bytearray()
    if int(headers.get(b"content-length", 0)) > MAX_REQUEST_BYTES:
        raise TOO_LARGE.copy()
    while (message := await receive())["type"] == "http.request":
        body += message["body"]
        if len(body) > MAX_REQUEST_BYTES:
            raise TOO_LARGE.copy()
        if not message["more_body"]:
            return bytes(body)
    return None


async def _respond(send: Send, status: int, text: str, kind: bytes = b"application/json") -> None:
    body = text.encode()
    headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
