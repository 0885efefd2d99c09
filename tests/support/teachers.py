"""A real model behind the routes by which vLLM and SGLang score a prompt."""

import json
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

from freewheel.chat.tokenizer_files import read_tokenizer

from support.models import plain_logprobs, plain_model


class TeacherServer:
    """Answers as `kind` does. While `status` is set, it answers every scoring request with that."""

    def __init__(self, folder, kind):
        self.kind = kind
        self.status = None
        self.distort = lambda logprob: logprob
        self.context = 8192
        self.scored = []
        self.tokenizer = read_tokenizer(folder)
        self.url = ""
        self._model = plain_model(folder)

    def answer(self, path, body):
        if path == "/v1/models":
            return 200, {"data": [{"id": "big", "owned_by": self.kind, "max_model_len": self.context}]}
        if path == "/tokenize":
            tokens = self.tokenizer.encode(body["prompt"], add_special_tokens=body["add_special_tokens"])
            return 200, {"tokens": tokens.ids}
        if self.status:
            return self.status, {"error": "not now"}
        if (self.kind, path) == ("vllm", "/v1/completions"):
            entries = [{str(token): {"logprob": logprob}} for logprob, token in self._score(body["prompt"])]
            return 200, {"choices": [{"prompt_logprobs": [None, *entries]}]}
        if (self.kind, path) == ("sglang", "/generate"):
            start = body["logprob_start_len"]
            entries = [(None, body["input_ids"][start]), *self._score(body["input_ids"])[start:]]
            last_id = self.tokenizer.get_vocab_size() - 1
            listed = [[logprob, token if token < last_id else 0, None] for logprob, token in entries]
            return 200, {"meta_info": {"input_token_logprobs": listed}}
        return 404, {}

    @torch.no_grad()
    def _score(self, tokens):
        self.scored.append(tokens)
        logprobs = map(self.distort, plain_logprobs(self._model, tokens).tolist())
        return list(zip(logprobs, tokens[1:], strict=True))


@contextmanager
def teacher_server(folder, kind):
    teacher = TeacherServer(folder, kind)
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            content = self.rfile.read(int(self.headers["Content-Length"] or 0))
            with lock:
                already_scored = len(teacher.scored)
                status, reply = teacher.answer(self.path, json.loads(content or "null"))
                if self.has_hung_up():  # as when another request of its group was refused
                    del teacher.scored[already_scored:]
                    return
            text = json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)

        do_GET = do_POST

        def has_hung_up(self):
            with suppress(BlockingIOError):
                return not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            return False

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        teacher.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield teacher
        finally:
            server.shutdown()
