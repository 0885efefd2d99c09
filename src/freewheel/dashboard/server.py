"""Serves the page and its queries."""

import errno
import ipaddress
import socket
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from freewheel.dashboard.page import as_json_text, build_page
from freewheel.dashboard.routes import run_query
from freewheel.dashboard.run_reader import RunReader
from freewheel.errors import InputError
from freewheel.terminal import printable

DEFAULT_PORT = 8642
HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def serve(runs: Sequence[RunReader], host: str, port: int | None) -> None:
    """Serve until Ctrl-C. With no `port` it takes the default, or any free one if that is in use."""
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        bound = ipaddress.ip_address(address)
        names = {"localhost", host.lower()} | (set() if bound.is_loopback else {socket.gethostname().lower()})
        app = HostHeaderCheck(application(runs), names, is_local=bound.is_loopback)
        shown = f"[{host}]" if ":" in host else host
        if bound.is_unspecified:
            shown = socket.gethostname()
        if not bound.is_loopback:
            print("There is no password: whoever can reach this address can read every episode.")
        title = ", ".join(run.name for run in runs)
        print(printable(f"Showing {title} at http://{shown}:{port}/ (Ctrl-C stops it)"), flush=True)
        config = uvicorn.Config(app, http="h11", log_level="error", lifespan="off", ws="none")
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def application(runs: Sequence[RunReader]) -> Starlette:
    def page(_: Request) -> Response:
        return HTMLResponse(build_page(), headers=HEADERS)

    def api(request: Request) -> Response:
        try:
            status = 200
            content = run_query(runs, request.path_params["query"], request.query_params)
        except InputError as error:
            status = 400
            content = {"error": str(error)}
        return Response(as_json_text(content), status, HEADERS, "application/json")

    return Starlette(routes=[Route("/", page), Route("/api/{query}", api)])


class HostHeaderCheck:
    """Guards against DNS rebinding: a site that points its name at this machine could read the runs."""

    def __init__(self, app: ASGIApp, names: set[str], *, is_local: bool) -> None:
        self._app = app
        self._names = names
        self._is_local = is_local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = PlainTextResponse("This Host is refused. Use the address that the command printed.", 403)
        app = self._app if self.allows(Request(scope).headers.get("host", "")) else refusal
        await app(scope, receive, send)

    def allows(self, header: str) -> bool:
        """Any port will do, since a tunnel may change it."""
        with suppress(ValueError):
            name = "" if "@" in header else urlsplit(f"//{header}").hostname or ""
            return name in self._names or ipaddress.ip_address(name).is_loopback or not self._is_local
        return False


def _listen(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, DEFAULT_PORT if port is None else port), family=family)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise InputError(f"Can't listen on {host}: {error.strerror}. Check --host and --port.") from None
        if port is not None:
            raise InputError(f"--port: {port} is in use. Choose another, or leave it out.") from None
    return _listen(host, 0)
