"""JSON over HTTP to one server, with thousands of requests open at once."""

from typing import Any

import httpx2

from freewheel.errors import RunError

SHOWN_CHARACTERS = 400


class ServerError(RunError):
    """A request failed. It carries the HTTP status, so that no caller has to read the message."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """None if there was no answer at all."""


class ConnectionPool:
    """Keeps a client for each connection, since one client searches all its connections for every request."""

    def __init__(self, url: str, api_key: str = "") -> None:
        self.url = url.rstrip("/")
        self.api_key = api_key
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._certificates = httpx2.create_ssl_context()
        self._idle: list[httpx2.AsyncClient] = []

    async def get(self, path: str, **query: Any) -> Any:
        return await self._request("GET", path, None, query)

    async def post(self, path: str, body: dict[str, Any] | None = None, **query: Any) -> Any:
        return await self._request("POST", path, body, query)

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    async def _request(
        self, method: str, path: str, body: dict[str, Any] | None, query: dict[str, Any]
    ) -> Any:
        client = self._idle.pop() if self._idle else self._connect()
        try:
            response = await client.request(method, self.url + path, json=body, params=query)
        except httpx2.HTTPError as error:
            raise ServerError(f"{self.url} gave no answer to {path} ({type(error).__name__}).") from None
        finally:
            self._idle.append(client)
        if not response.is_success:
            text = " ".join(response.text.split())[:SHOWN_CHARACTERS]
            raise ServerError(
                f"{self.url}{path} answered {response.status_code}: {text}", response.status_code
            )
        return response.json() if "json" in response.headers.get("content-type", "") else response.text

    def _connect(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers=self._headers,
            verify=self._certificates,
            timeout=None,
            trust_env=False,  # a proxy for the internet must not get the traffic inside a cluster
            limits=httpx2.Limits(keepalive_expiry=2.0),  # well before the server hangs up, at 5 s
        )
