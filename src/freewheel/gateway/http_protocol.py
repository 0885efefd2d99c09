"""uvicorn's HTTP on httptools, which takes a fifth off the cost of an agent's turn, with two gaps closed."""

import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 2**16
_UPGRADE_HEADER = re.compile(rb"\r\nupgrade:[^\r]*", re.IGNORECASE)


class HttpProtocol(HttpToolsProtocol):
    """httptools buffers headers without limit, and drops the body of a request that offers an upgrade."""

    _head_bytes = 0
    """How much has arrived since the parser last finished a head or passed on part of a body."""
    _is_between_requests = True

    def data_received(self, data: bytes) -> None:
        if self._is_between_requests:  # Java's client, for one, offers HTTP/2
            head, blank_line, rest = data.partition(b"\r\n\r\n")
            data = _UPGRADE_HEADER.sub(b"", head) + blank_line + rest
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"A request's headers may have at most {MAX_HEAD_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        self._is_between_requests = False
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_between_requests = True
        super().on_message_complete()
