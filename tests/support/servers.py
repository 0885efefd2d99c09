"""A JSON server on loopback that answers as a test tells it to."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _QuietHandler(BaseHTTPRequestHandler):
    """Keeps the request log out of the tests' output."""

    def log_message(self, *_):
        pass


@contextmanager
def serving(answer, models=None):
    """`answer(body)` gives a status, a JSON value and headers. The server has `url` and `requests`.

    `models` is its answer to any GET.
    """

    class Handler(_QuietHandler):
        """Records each request, and replies with `answer`."""

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append({"path": self.path, "headers": self.headers, "body": body})
            self.reply(*answer(body))

        def do_GET(self):
            self.reply(200 if models else 404, models, {})

        def reply(self, status, value, headers):
            content = json.dumps(value).encode()
            self.send_response(status)
            for name, text in {"Content-Length": str(len(content)), **headers}.items():
                self.send_header(name, text)
            self.end_headers()
            self.wfile.write(content)

    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def routing(routes):
    """Gives each path's statuses and values in turn, then repeats the last. It has `url` and `paths`."""

    class Handler(_QuietHandler):
        """Replies from `routes`, whatever the method."""

        def do_GET(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            path = self.path.partition("?")[0]
            answers = routes.get(path, [(404, None)])
            status, value = answers[min(server.paths.count(path), len(answers) - 1)]
            server.paths.append(path)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.paths = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def says(text):
    return 200, {"choices": [{"message": {"content": text}}]}, {}


def verdict(score, reason="fine"):
    return says(json.dumps({"reason": reason, "score": score}))
