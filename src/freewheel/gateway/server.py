"""The HTTP side of the gateway. Each environment worker has its own, so agents only ever call loopback."""

import asyncio
import json
import os
import secrets
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import uvicorn
from starlette.types import Receive, Scope, Send

from freewheel.errors import InputError
from freewheel.gateway import openai_chat
from freewheel.gateway.channel import Channel
from freewheel.gateway.endpoint import MODEL, Endpoint
from freewheel.gateway.request import RequestError
from freewheel.network import listen

MAX_REQUEST_BYTES = 16 * 2**20
WRONG_KEY = RequestError("The API key is wrong, or its episode has ended.", "invalid_api_key", 401)
TOO_LARGE = RequestError(f"A request may have at most {MAX_REQUEST_BYTES:,} bytes.", "request_too_large", 413)
UNKNOWN_URL = RequestError(
    "Only POST /v1/chat/completions and GET /v1/models are served.", "unknown_url", 404
)
MODEL_CARD = {"id": MODEL, "object": "model", "created": 0, "owned_by": "freewheel"}


class Gateway:
    """A bare ASGI application, since a framework's routing would cost as much as the rest of a request."""

    def __init__(self, base_url: str, ignored_fields: Collection[str]) -> None:
        self._base_url = base_url
        self._ignored_fields = ignored_fields
        self._channels: dict[bytes, Channel] = {}
        """By API key."""

    def open_channel(self) -> Channel:
        key = f"fw-{secrets.token_urlsafe(24)}"
        channel = Channel(Endpoint(self._base_url, key, MODEL), self._ignored_fields)
        self._channels[key.encode()] = channel
        return channel

    def close_channel(self, channel: Channel) -> None:
        self._channels.pop(channel.endpoint.api_key.encode(), None)
        channel.close(WRONG_KEY)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        route = (scope["method"], scope["path"])
        key = headers.get(b"authorization", b"").rpartition(b" ")[2]
        try:
            if key not in self._channels:
                raise WRONG_KEY.copy()
            if route == ("POST", "/v1/chat/completions"):
                await self._chat_completion(key, headers, receive, send)
            elif route == ("GET", "/v1/models"):
                await _respond(send, 200, json.dumps({"object": "list", "data": [MODEL_CARD]}))
            elif route == ("GET", f"/v1/models/{MODEL}"):
                await _respond(send, 200, json.dumps(MODEL_CARD))
            else:
                raise UNKNOWN_URL.copy()
        except RequestError as error:
            await _respond(send, error.status, json.dumps(openai_chat.error_body(error)))

    async def _chat_completion(
        self, key: bytes, headers: dict[bytes, bytes], receive: Receive, send: Send
    ) -> None:
        body = await _read_body(receive, headers)
        if body is None:
            return
        channel = self._channels.get(key)
        if channel is None:  # its episode ended while the body came in
            raise WRONG_KEY.copy()
        pending = channel.submit(body, is_retry=headers.get(b"x-stainless-retry-count", b"0") != b"0")
        if await _disconnects_before(pending.response, receive):
            pending.is_abandoned = True
            return
        response = pending.response.result()
        if isinstance(response, RequestError):
            raise response.copy()
        channel.delivered.add(pending.number)
        id = f"chatcmpl-{os.urandom(8).hex()}"
        if pending.options.stream:
            chunks = openai_chat.chunks(id, response, include_usage=pending.options.include_usage)
            events = [f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]")]
            await _respond(send, 200, "".join(events), b"text/event-stream")
        else:
            await _respond(send, 200, json.dumps(openai_chat.completion(id, response)))


class _Server(uvicorn.Server):
    """Leaves the process's signal handlers to the run."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@asynccontextmanager
async def serve_gateway(host: str, ignored_fields: Collection[str] = ()) -> AsyncIterator[Gateway]:
    try:
        listener = listen(host)
    except OSError as error:
        raise InputError(
            f"gateway_host: can't listen on {host} ({error.strerror}). Name an address of this machine"
        ) from None
    url_host = f"[{host}]" if ":" in host else host
    port = listener.getsockname()[1]
    gateway = Gateway(f"http://{url_host}:{port}/v1", ignored_fields)
    config = uvicorn.Config(
        gateway,
        interface="asgi3",
        timeout_keep_alive=600,  # a connection that closed while a tool ran would cost its client a retry
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="critical",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
    )
    server = _Server(config)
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
    while True:
        message = await receive()
        if message["type"] != "http.request":
            return None
        body += message["body"]
        if len(body) > MAX_REQUEST_BYTES:
            raise TOO_LARGE.copy()
        if not message["more_body"]:
            return bytes(body)


async def _disconnects_before(response: asyncio.Future[Any], receive: Receive) -> bool:
    """Wait for the response or for the client to leave. The body must have been read."""
    disconnect: asyncio.Future[Any] = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([response, disconnect], return_when=asyncio.FIRST_COMPLETED)
        return disconnect.done()
    finally:
        disconnect.cancel()


async def _respond(send: Send, status: int, text: str, content_type: bytes = b"application/json") -> None:
    body = text.encode()
    headers = [(b"content-type", content_type), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
