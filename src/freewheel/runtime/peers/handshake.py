"""Both ends of a new connection prove that they have a key, which never crosses it."""

import asyncio
import hmac
import secrets
import socket

NONCE_BYTES = 32
DIGEST = "sha256"
DIGEST_BYTES = 32
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}
"""A link that has gone silent ends within 30 s. The last is for one with a request under way, which gets no
probes and would be retried for 15 minutes. macOS lacks it and the first."""


def new_key() -> bytes:
    return secrets.token_bytes(32)


async def authenticate(connection: socket.socket, key: bytes, *, is_server: bool) -> None:
    """Raises `ConnectionError` unless the other end has `key`. It reads nothing past the handshake."""
    loop = asyncio.get_running_loop()
    _configure(connection)
    own_nonce = secrets.token_bytes(NONCE_BYTES)
    await loop.sock_sendall(connection, own_nonce)
    other_nonce = await _receive(connection, NONCE_BYTES)
    # With the role in it, a proof can't be sent back to the end that gave it. With the listener's port,
    # whatever has taken a dead worker's port can't pass it on to a live one.
    address = connection.getsockname() if is_server else connection.getpeername()
    port = int(address[1]).to_bytes(2)
    proof = hmac.digest(key, bytes([is_server]) + port + own_nonce + other_nonce, DIGEST)
    expected = hmac.digest(key, bytes([not is_server]) + port + other_nonce + own_nonce, DIGEST)
    await loop.sock_sendall(connection, proof)
    if not hmac.compare_digest(await _receive(connection, DIGEST_BYTES), expected):
        raise ConnectionError("it doesn't have this run's key")


def _configure(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


async def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        part = await asyncio.get_running_loop().sock_recv(connection, size - len(data))
        if not part:
            raise ConnectionError("it hung up")
        data += part
    return data
